"""Sends requests on a schedule. Encoding comes before the first, and parsing after the last."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter, thread_time
from typing import Any

import msgspec

from ferrule.cli.bench.client.connection import CONNECT_SECONDS, Pool, Reply
from ferrule.cli.bench.client.outcome import Outcome, failure, read
from ferrule.errors import FerruleError

STREAM = {"stream": True, "stream_options": {"include_usage": True}}

logger = logging.getLogger(__name__)


async def load(
    url: str,
    bodies: Iterable[Mapping[str, Any]],
    *,
    concurrency: int | None = None,
    arrivals: Sequence[float] | None = None,
    headers: Mapping[str, str] | None = None,
    verify: bool = True,
    timeout: float = 6 * 3600,
    on_reply: Callable[[], object] = lambda: None,
) -> list[Outcome]:
    """Posts each body, with `STREAM` as its defaults, and returns their outcomes in order.

    A request leaves `arrivals[i]` seconds after the start, or at once, but waits while
    `concurrency` others are in flight. Its times and its `timeout` run from when it leaves.
    Only a server that cannot be reached at the start is an error.
    """
    with Pool(url, headers or {}, verify) as pool:
        requests = [pool.encode("POST", msgspec.json.encode({**STREAM, **b})) for b in bodies]
        if arrivals is not None and len(arrivals) != len(requests):
            raise FerruleError(f"{len(requests)} bodies need as many arrivals, not {len(arrivals)}")
        if concurrency is not None and concurrency < 1:
            raise FerruleError(f"concurrency is {concurrency}: give 1 or more, or None")
        most = min(concurrency or len(requests), len(requests))
        await pool.open(most if concurrency or arrivals is None else 1)
        slots = asyncio.Semaphore(most)

        async def send(request: bytes) -> Reply:
            reply = await pool.exchange(request, timeout)
            slots.release()
            on_reply()
            return reply

        tasks = []
        with _timed() as start:
            async with asyncio.TaskGroup() as group:
                for i, request in enumerate(requests):
                    # Even with no delay this yields, so a burst does not hold up its first replies.
                    delay = 0 if arrivals is None else start + arrivals[i] - perf_counter()
                    await asyncio.sleep(delay)
                    await slots.acquire()
                    tasks.append(group.create_task(send(request)))
    return [read(task.result()) for task in tasks]


async def first_model(
    url: str, *, headers: Mapping[str, str] | None = None, verify: bool = True
) -> str:
    """The first name in the list at `url`, which is a server's `/v1/models`."""
    with Pool(url, headers or {}, verify) as pool:
        await pool.open(1)
        reply = await pool.exchange(pool.encode("GET"), CONNECT_SECONDS)
    if not (cause := failure(reply)):
        with contextlib.suppress(msgspec.DecodeError, ValueError, LookupError, TypeError):
            return str(msgspec.json.decode(b"".join(reply.pieces))["data"][0]["id"])
    raise FerruleError(f"{url} names no model ({cause or 'no list of them'}): pass --model")


@contextlib.contextmanager
def _timed() -> Iterator[float]:
    """Keeps the collector's pauses out of the times, and warns if the client could not keep up."""
    collects = gc.isenabled()
    gc.disable()
    start, busy = perf_counter(), thread_time()
    try:
        yield start
    finally:
        if collects:
            gc.enable()
    if (seconds := perf_counter() - start) > 1 and thread_time() - busy > 0.95 * seconds:
        logger.warning("The client filled its core, so the server may be faster than it seems.")
