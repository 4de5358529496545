"""Takes jobs in, for any front: checks them off the event loop, and bounds how many are open."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from ferrule.config import EngineConfig
from ferrule.discovery import Plugins
from ferrule.errors import FerruleError
from ferrule.frontend.adapters import Found
from ferrule.frontend.async_pipeline import AsyncPipeline, Ticket
from ferrule.frontend.pins import Pins
from ferrule.replies import FALLBACK, choose_format
from ferrule.server.answer import Answer
from ferrule.server.catalogue import Catalogue
from ferrule.server.config import ServiceConfig
from ferrule.server.conversations import Conversations, read_template
from ferrule.server.monitor import Monitor
from ferrule.server.preparation import Preparer
from ferrule.server.protocols.base import Body, Generative, Query, Writer, read_body
from ferrule.server.refusals import Refusal

logger = logging.getLogger(__name__)

T = TypeVar("T")
B = TypeVar("B", bound=Body)

_THREADS = 8
_SMALL_BODY_BYTES = 2**14
"""So much takes less time to decode than to hand to a thread."""


class Service:
    """Making one starts the engine, once all that can be checked without it has been."""

    def __init__(self, engine: EngineConfig, config: ServiceConfig) -> None:
        self.config, plugins = config, Plugins()
        self.catalogue = Catalogue(engine, config, plugins.lora_resolvers())
        self.names = self.catalogue.names
        template, formats = read_template(config.chat_template), plugins.tool_formats()
        choose = functools.partial(choose_format, config.tool_call_parser, extra=formats)
        choose("")  # refuses an unknown name
        self.monitor = Monitor(config, self.names[0])
        self.pipeline = AsyncPipeline(engine, self.monitor.stepped)
        self.intake = self.pipeline.intake
        self.monitor.started(self.intake.limits)
        self.conversations = Conversations(self.intake, config, template, choose)
        self.capacity = self.intake.limits.max_num_seqs + config.max_queued_requests
        self._preparer = Preparer(self.intake, self.conversations, self.capacity)
        self._num_open = 0
        self._threads = ThreadPoolExecutor(_THREADS, "ferrule-text")
        asyncio.run(self.catalogue.start(Pins(self.pipeline)))

    @contextlib.asynccontextmanager
    async def answering(
        self, kind: type[Generative], data: bytes, headers: Mapping[str, str]
    ) -> AsyncIterator[Writer]:
        """The request runs within it, and counts as open until the answer has been sent."""
        arrived = time.monotonic()
        self.pipeline.check_available()
        with contextlib.ExitStack() as stack:
            with self._holding(1):
                body = await self._read(kind, data)
                lora = stack.enter_context(await self.catalogue.choose(body.model))
                request_id = headers.get("x-request-id", "")[:256]
                writer = await self.aside(self._prepare, body, lora, request_id)
            del data, body
            answer = writer.answer
            stack.enter_context(self._holding(len(answer.choices)))
            stack.enter_context(self.monitor.watching(answer, arrived, headers))
            self.pipeline.open(answer.ticket)
            stack.callback(self.pipeline.close, answer.ticket)
            yield writer

    async def whole(self, writer: Writer) -> bytes:
        """Waits for an answer that is not streamed, and encodes it."""
        await writer.answer.ticket.news()
        return await self.aside(lambda: msgspec.json.encode(writer.whole(writer.answer.take())))

    async def query(self, kind: type[Query], data: bytes) -> bytes:
        with self._holding(1):
            body = await self._read(kind, data)
            with await self.catalogue.choose(body.model):
                return await self.aside(
                    lambda: msgspec.json.encode(body.reply(self.intake, self.conversations))
                )

    def aside(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Runs work that grows with a request on another thread, so that streams keep flowing."""
        return asyncio.get_running_loop().run_in_executor(self._threads, function, *args)

    def close(self) -> None:
        self.pipeline.shutdown()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.monitor.close()

    @contextlib.contextmanager
    def _holding(self, samples: int) -> Iterator[None]:
        if self._num_open + samples > self.capacity:
            raise Refusal(429, "the server's queue is full: try again shortly")
        self._num_open += samples
        try:
            yield
        finally:
            self._num_open -= samples

    async def _read(self, kind: type[B], data: bytes) -> B:
        if len(data) <= _SMALL_BODY_BYTES:
            return read_body(kind, data)
        return await self.aside(read_body, kind, data)

    def _prepare(self, body: Generative, lora: Found | None, request_id: str) -> Writer:
        job = dataclasses.replace(body.job(), lora=lora)
        try:
            generations, choices = self._preparer.prepare(job)
        except FerruleError as error:
            raise body.in_own_terms(error) from None
        answer = Answer(
            id=job.request_id or request_id or uuid.uuid4().hex,
            model=body.model or self.names[0],
            ticket=Ticket(generations, bool(body.stream)),
            choices=choices,
            intake=self.intake,
            new_call_id=(self.conversations.format or FALLBACK).new_call_id,
            tokens_as_ids=self.config.return_tokens_as_token_ids,
        )
        if self.config.enable_log_requests:
            for prompt in (each.prompt.text or each.prompt.as_list for each in generations):
                logger.info("Request %r: %r", answer.id, prompt[: self.config.max_log_len])
        return body.writer(answer)
