"""One request over HTTP: its body in, its answer out, and an eye on the client meanwhile."""

import asyncio
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ferrule.frontend.async_pipeline import Ticket
from ferrule.server.protocols.base import Generative, Query, Writer
from ferrule.server.refusals import Refusal
from ferrule.server.service import Service

_JSON = "application/json"
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}


class Exchange(Response):
    """A response that reads the request itself, as only then can it see the client leave."""

    def __init__(self, service: Service, kind: type[Generative | Query], patience: float) -> None:
        super().__init__()
        self._service, self._kind, self._patience = service, kind, patience

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._respond(Headers(scope=scope), receive, send)
        except Exception as error:
            response = refusing(Refusal.of(error), self._kind.path)
            self._service.monitor.refused(response.status_code)
        if response:
            await response(scope, receive, send)

    async def _respond(self, headers: Headers, receive: Receive, send: Send) -> Response | None:
        service, kind = self._service, self._kind
        if issubclass(kind, Query):
            return Response(
                await service.query(kind, await self._read(headers, receive)), 200, None, _JSON
            )
        async with service.answering(kind, await self._read(headers, receive), headers) as writer:
            ticket, named = writer.answer.ticket, {"x-request-id": quote(writer.answer.id, ":/=+")}
            watcher = asyncio.create_task(self._abort_if_left(ticket, receive))
            try:
                if not ticket.is_streamed:
                    return Response(await service.whole(writer), 200, named, _JSON)
                raw = Headers(_STREAM_HEADERS | named).raw
                await send({"type": "http.response.start", "status": 200, "headers": raw})
                # As a task of its own, it is not resumed through every middleware for each token.
                await asyncio.create_task(_stream(writer, send))
                return None
            finally:
                watcher.cancel()

    async def _read(self, headers: Headers, receive: Receive) -> bytes:
        limit = self._service.config.max_body_bytes
        return await receive_json(headers, receive, limit, self._patience)

    async def _abort_if_left(self, ticket: Ticket, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._service.pipeline.close(ticket, _left())


async def receive_json(headers: Headers, receive: Receive, limit: int, patience: float) -> bytes:
    # A web page can post other types to any address without asking first.
    if headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
        raise Refusal(415, f"the header Content-Type must be {_JSON}", "Content-Type")
    pieces, size = [], 0
    announced = int(headers.get("content-length", 0))
    while max(size, announced) <= limit:
        try:
            async with asyncio.timeout(patience):
                message = await receive()
        except TimeoutError:
            raise Refusal(408, "the request's body stopped coming") from None
        if message["type"] == "http.disconnect":
            raise _left()
        pieces.append(message.get("body", b""))
        size += len(pieces[-1])
        if size <= limit and not message.get("more_body"):
            return b"".join(pieces)
    raise Refusal(413, f"the request's body is larger than max_body_bytes={limit}")


async def _stream(writer: Writer, send: Send) -> None:
    """While a send waits for a slow client, tokens gather, and the next delta holds them all."""
    answer, ticket = writer.answer, writer.answer.ticket
    try:
        while True:
            await ticket.news()
            events = b"".join(map(writer.write, answer.take()))
            if not ticket.num_open:
                events += writer.end()
                break
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": True})
    except Exception as error:
        events = writer.fail(Refusal.of(error))
    await send({"type": "http.response.body", "body": events})


def json_response(
    content: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, _JSON)


def refusing(refusal: Refusal, path: str) -> Response:
    return json_response(refusal.body(path), refusal.status, refusal.headers)


def _left() -> Refusal:
    return Refusal(499, "the client has closed the connection")
