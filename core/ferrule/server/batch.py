"""Runs the lines of a batch file through a `Service`, as many at once as keep the engine full."""

import asyncio
import contextlib
import gc
import hashlib
import reprlib
import signal
import sys
from dataclasses import dataclass

import msgspec
import uvloop

from ferrule.config import EngineConfig
from ferrule.errors import EngineDeadError, FerruleError
from ferrule.progress import Progress
from ferrule.server.batch_files import Line, Requests, Results
from ferrule.server.config import ServiceConfig
from ferrule.server.job import Chat
from ferrule.server.protocols import BODIES
from ferrule.server.protocols.base import Generative, Query, read_body
from ferrule.server.refusals import Refusal
from ferrule.server.service import Service

_KINDS = {kind.path: kind for kind in BODIES}
_LINES_PER_SEAT = 4
"""For each of `max_num_seqs`: while one line runs, others wait, are prepared or are written."""
_MAX_OPEN_BYTES = 2**27


class _Envelope(msgspec.Struct):
    custom_id: object = None
    method: object = "POST"
    url: object = None
    body: msgspec.Raw = msgspec.Raw()


@dataclass
class _Entry:
    """A line, as far as it has been understood."""

    number: int
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    num_samples: int = 1


def run_batch(
    engine: EngineConfig, serving: ServiceConfig, requests: Requests, results: Results
) -> int:
    """Returns the exit status, which is 0 unless a signal cut it short."""
    with contextlib.closing(Service(engine, serving)) as service:
        gc.freeze()
        results.begin()
        seconds = 0.2 if sys.stderr.isatty() else 10
        with Progress(total=requests.num_lines, unit="line", mininterval=seconds) as progress:
            return uvloop.run(_Batch(service, results, progress).run(requests))


class _Batch:
    def __init__(self, service: Service, results: Results, progress: Progress) -> None:
        self._service, self._results, self._progress = service, results, progress
        self._seen: set[bytes] = set()
        """A digest of each custom_id, which is all that stays of a line."""
        self._num_lines = self._num_samples = self._num_bytes = 0
        self._one_ended = asyncio.Event()

    async def run(self, requests: Requests) -> int:
        """The loop handles signals, so that none can come in the middle of a write."""
        feeding, status = asyncio.create_task(self._feed(requests)), 0

        def stop(number: int) -> None:
            nonlocal status
            status = 128 + number
            feeding.cancel()

        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await feeding
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        return status

    async def _feed(self, requests: Requests) -> None:
        async with asyncio.TaskGroup() as tasks:
            for line in requests:
                entry = _Entry(line.number)
                try:
                    self._read(line, entry)
                except Exception as error:
                    self._fail(entry, error)
                    await asyncio.sleep(0)
                    continue
                while self._num_lines and not self._has_room(entry):
                    self._one_ended.clear()
                    await self._one_ended.wait()
                self._hold(entry, 1)
                tasks.create_task(self._answer(entry))

    def _read(self, line: Line, entry: _Entry) -> None:
        if line.content is None:
            limit = self._service.config.max_body_bytes
            raise Refusal(413, f"it is larger than max_body_bytes={limit}")
        envelope = _decode(line.content)
        if not (envelope.custom_id and isinstance(envelope.custom_id, str)):
            raise FerruleError("custom_id is required, as a string that is not empty", "custom_id")
        entry.custom_id = envelope.custom_id
        digest = hashlib.blake2b(entry.custom_id.encode(), digest_size=15).digest()
        if digest in self._seen:
            raise FerruleError("an earlier line has the same custom_id", "custom_id")
        self._seen.add(digest)
        if not (isinstance(url := envelope.url, str) and url in _KINDS):
            message = f"url must be one of {', '.join(_KINDS)}, not {reprlib.repr(url)}"
            raise Refusal(404, message, "url")
        entry.url, entry.body = url, bytes(envelope.body)
        if str(envelope.method).upper() != "POST":
            raise Refusal(405, "method must be POST", "method")
        if not entry.body:
            raise FerruleError("body is required", "body")
        if issubclass(kind := _KINDS[url], Generative):
            entry.num_samples = _count_samples(read_body(kind, entry.body))

    def _has_room(self, entry: _Entry) -> bool:
        """Counts samples as the service does, which therefore never finds its queue full."""
        return (
            self._num_samples + entry.num_samples <= self._service.capacity
            and self._num_lines < _LINES_PER_SEAT * self._service.intake.limits.max_num_seqs
            and self._num_bytes < _MAX_OPEN_BYTES
        )

    def _hold(self, entry: _Entry, sign: int) -> None:
        self._num_lines += sign
        self._num_samples += sign * entry.num_samples
        self._num_bytes += sign * len(entry.body)

    async def _answer(self, entry: _Entry) -> None:
        service, kind = self._service, _KINDS[entry.url]
        try:
            if issubclass(kind, Query):
                body = await service.query(kind, entry.body)
            else:
                async with service.answering(kind, entry.body, {}) as writer:
                    body = await service.whole(writer)
        except EngineDeadError:
            raise
        except Exception as error:
            self._fail(entry, error)
        else:
            assert entry.custom_id
            self._results.answer(entry.custom_id, body)
            self._progress.update()
        self._hold(entry, -1)
        self._one_ended.set()

    def _fail(self, entry: _Entry, error: Exception) -> None:
        self._results.fail(entry.custom_id, entry.number, entry.url, Refusal.of(error))
        self._progress.update()


def _decode(content: bytes) -> _Envelope:
    try:
        return msgspec.json.decode(content, type=_Envelope)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = "a carriage return alone ends no line" if b"\r" in content else error
        raise FerruleError(f"it is not a JSON object on one line: {cause}") from None


def _count_samples(body: Generative) -> int:
    if body.stream:
        raise FerruleError("a batch cannot stream: leave stream out", "stream")
    job = body.job()
    num_prompts = 1 if isinstance(job.source, Chat) else len(job.source)
    return max(1, num_prompts * (job.sampling.get("n") or 1))
