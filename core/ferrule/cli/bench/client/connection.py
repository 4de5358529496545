"""HTTP/1.1 that notes when each piece of a reply arrived, and does nothing else with it.

aiohttp wakes a task for each read. At 256 streams and 140,000 events/s that fills a core, and
first tokens seem to take ten times as long as they do.
"""

import asyncio
import errno
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Self, cast
from urllib.parse import quote, urlsplit

import httptools

from ferrule.errors import FerruleError

CONNECT_SECONDS = 30
# A server may close an idle connection just as a request leaves. uvicorn waits 5 s to do so.
IDLE_SECONDS = 2


@dataclass(slots=True)
class Reply:
    """Times are those of `perf_counter`, and `times[i]` is when `pieces[i]` was read."""

    start: float
    end: float = 0.0
    status: int = 0
    times: list[float] = field(default_factory=list)
    pieces: list[bytes] = field(default_factory=list)
    error: str | None = None
    """Why it is not a whole HTTP response."""


class _Connection(asyncio.Protocol):
    """Carries one request at a time. The parser calls the methods that begin with `on_`."""

    transport: asyncio.Transport
    _reply: Reply

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._ended: asyncio.Future[None] | None = None
        self._last_read = perf_counter()
        self._has_length = False

    def is_usable(self) -> bool:
        return not self.transport.is_closing() and perf_counter() - self._last_read < IDLE_SECONDS

    def send(self, request: bytes, reply: Reply) -> asyncio.Future[None]:
        self._reply, self._has_length = reply, False
        self._ended = ended = asyncio.get_running_loop().create_future()
        if self.transport.is_closing():
            self.connection_lost(None)
        else:
            self.transport.write(request)
        return ended

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._last_read = perf_counter()
        if not self._ended:  # such as a 408, which answers no request
            self.transport.abort()
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._end(f"the reply is not HTTP ({error})")
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._ended:
            is_whole = self._reply.status and not self._has_length and not exc
            self._end(None if is_whole else "the connection closed before the reply ended")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._reply.status = status

    def on_body(self, piece: bytes) -> None:
        self._reply.times.append(self._last_read)
        self._reply.pieces.append(piece)

    def on_message_complete(self) -> None:
        if self._reply.status:
            self._end(None)
            if not self._parser.should_keep_alive():
                self.transport.abort()

    def _end(self, error: str | None) -> None:
        if self._ended and not self._ended.done():
            self._reply.error = error
            self._ended.set_result(None)
        self._ended = None


class Pool:
    """Connections to one URL, which are reused until the `with` block ends."""

    def __init__(self, url: str, headers: Mapping[str, str], verify: bool) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("no scheme or no host")
            self._address = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
            parts.hostname.encode("idna")
        except ValueError:
            raise FerruleError(f"{url!r} is not a URL: write http://HOST:PORT") from None
        if parts.username is not None:
            raise FerruleError("the URL has a user name: send an Authorization header instead")
        self._url = url
        self._tls = _tls_context(verify) if parts.scheme == "https" else None
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._target = quote(target, safe="%/:?=&@+,;")
        self._headers = _header_lines({"host": parts.netloc, **headers})
        self._idle: list[_Connection] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for connection in self._idle:
            connection.transport.abort()

    def encode(self, method: str, body: bytes = b"") -> bytes:
        head = f"{method} {self._target} HTTP/1.1\r\n{self._headers}content-length: {len(body)}"
        return head.encode(errors="surrogateescape") + b"\r\n\r\n" + body

    async def open(self, count: int) -> None:
        """Connects ahead of need."""
        self._idle.append(await self._connect())
        others = (self._connect() for _ in range(count - 1))
        results = await asyncio.gather(*others, return_exceptions=True)
        self._idle += [result for result in results if isinstance(result, _Connection)]
        for result in results:
            if isinstance(result, BaseException):
                raise result

    async def exchange(self, request: bytes, timeout: float) -> Reply:
        """A failure is in the reply. If no connection is free, the time to make one counts."""
        while self._idle and not self._idle[-1].is_usable():
            self._idle.pop().transport.abort()
        reply, connection = Reply(perf_counter()), None
        try:
            async with asyncio.timeout(timeout):
                connection = self._idle.pop() if self._idle else await self._connect()
                await connection.send(request, reply)
            self._idle.append(connection)
            connection = None
        except TimeoutError:
            reply.error = f"the reply did not end within {timeout:g} s"
        except FerruleError as error:
            reply.error = str(error)
        finally:
            if connection:
                connection.transport.abort()
        reply.end = perf_counter()
        return reply

    async def _connect(self) -> _Connection:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return (await loop.create_connection(_Connection, *self._address, ssl=self._tls))[1]
        except OSError as error:
            raise FerruleError(f"cannot reach {self._url} {_explain(error)}") from None


def _explain(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"({error.verify_message}): name its authority in SSL_CERT_FILE, or pass --insecure"
    if isinstance(error, ssl.SSLError):
        return f"({error.reason}): check that the server speaks https"
    if error.errno == errno.EMFILE:
        return f"({os.strerror(errno.EMFILE)}): raise `ulimit -n`, or lower the concurrency"
    return f"({error.strerror or str(error) or 'no answer'}): start the server, or mend its address"


def _tls_context(verify: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _header_lines(headers: Mapping[str, str]) -> str:
    merged = {"content-type": "application/json"} | {k.lower(): v for k, v in headers.items()}
    for name, value in merged.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise FerruleError("a header has a bad name: use letters, digits and dashes")
        if re.search(r"[\r\n\0]", value):
            raise FerruleError(f"the header {name} has a line break in its value: remove it")
    return "".join(f"{name}: {value}\r\n" for name, value in merged.items())
