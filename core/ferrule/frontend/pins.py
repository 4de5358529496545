"""Keeps adapters in the engine's process, whatever becomes of their files."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from ferrule.frontend.adapters import Found
from ferrule.frontend.async_pipeline import AsyncPipeline
from ferrule.process.messages import Pin, Unpin


class Pins:
    """An adapter stays until each `pin` has had its `unpin`."""

    def __init__(self, pipeline: AsyncPipeline) -> None:
        self._pipeline = pipeline
        self._counts: Counter[object] = Counter()

    async def pin(self, found: Found) -> None:
        """Has the engine read it, and raises an error if it cannot be used."""
        self._counts[found.adapter.key] += 1
        try:
            await self._pipeline.do(Pin(found.adapter))
        except BaseException:
            self.unpin(found)
            raise

    def unpin(self, found: Found) -> None:
        key = found.adapter.key
        self._counts[key] -= 1
        if not self._counts[key]:
            del self._counts[key]
            self._pipeline.tell(Unpin(found.adapter))

    @contextlib.contextmanager
    def holding(self, found: Found) -> Iterator[Found]:
        """One more pin, on one that has some."""
        self._counts[found.adapter.key] += 1
        try:
            yield found
        finally:
            self.unpin(found)
