"""Compiles grammars and reads adapters on other threads, so that neither stalls a step."""

from concurrent.futures import Future, ThreadPoolExecutor

from ferrule.protocol import Adapter, Request
from ferrule.tokens.grammars import Grammars
from ferrule.worker.adapters import Library


class Preparations:
    grammars: Grammars | None = None

    def __init__(self, library: Library) -> None:
        self._library = library
        self._compiler = ThreadPoolExecutor(4, "ferrule-grammar")
        # Only one, so that requests that come together read their adapter once.
        self._reader = ThreadPoolExecutor(1, "ferrule-adapter")
        self._pinned: dict[object, Adapter] = {}

    def begin(self, request: Request) -> list[Future[None]]:
        """What must be done before the engine has the request."""
        tasks = []
        if request.grammar and self.grammars:
            tasks.append(self._compiler.submit(self.grammars.prepare, request.grammar))
        if adapter := request.adapter:
            if self._pinned.get(adapter.key, adapter).weights:
                self._library.prepare(adapter)  # which has nothing to read
            else:
                tasks.append(self._reader.submit(self._library.prepare, adapter))
        return tasks

    def pin(self, adapter: Adapter) -> Future[None]:
        """The library keeps weights for as long as an `Adapter` refers to them."""
        pinned = self._pinned.setdefault(adapter.key, adapter)
        return self._reader.submit(self._library.prepare, pinned)

    def unpin(self, adapter: Adapter) -> None:
        self._pinned.pop(adapter.key, None)

    def finish_reading(self) -> None:
        self._reader.submit(lambda: None).result()
