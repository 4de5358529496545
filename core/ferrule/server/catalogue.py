"""The names that a request's `model` may have: the model's own, and those of its adapters."""

import asyncio
import contextlib
import reprlib
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.frontend.adapters import AdapterFinder, Found
from ferrule.frontend.pins import Pins
from ferrule.hooks import LoRAResolver
from ferrule.lora import LoRARequest
from ferrule.server.config import ServiceConfig
from ferrule.server.refusals import Refusal
from ferrule.server.resolver import FolderResolver


class Catalogue:
    """A name keeps the weights that it was loaded with, since they are pinned in the engine."""

    def __init__(
        self, engine: EngineConfig, config: ServiceConfig, resolvers: Sequence[LoRAResolver]
    ) -> None:
        """Checks all that it can before the engine starts. `start` comes after."""
        self.names = config.served_model_name or [engine.model]
        self._engine, self._most = engine, config.max_served_loras
        self._finder = AdapterFinder(engine)
        self._resolvers = list(resolvers) if engine.enable_lora else []
        if engine.enable_lora and (folder := config.resolver_folder):
            self._resolvers.append(FolderResolver(folder, self.names))
        self._loaded: dict[str, Found] = {}
        self._resolved: OrderedDict[str, Found] = OrderedDict()  # the least recently used first
        self._loading = asyncio.Lock()
        self._resolving = weakref.WeakValueDictionary[str, asyncio.Lock]()
        for request in config.lora_requests:
            self._check_new(request)
            self._loaded[request.name] = self._find(request)

    async def start(self, pins: Pins) -> None:
        self._pins = pins
        for found in self._loaded.values():
            await pins.pin(found)

    @property
    def adapters(self) -> dict[str, LoRARequest]:
        return {name: each.request for name, each in {**self._resolved, **self._loaded}.items()}

    async def choose(self, name: str | None) -> contextlib.AbstractContextManager[Found | None]:
        """The adapter, if any. It stays pinned within the context, even if it is unloaded."""
        if not name or name in self.names:
            return contextlib.nullcontext()
        return self._pins.holding(self._loaded.get(name) or await self._resolve(name))

    async def load(self, request: LoRARequest) -> None:
        """If it fails, any adapter that has the name goes on serving."""
        async with self._loading:
            self._check_new(request)
            found = await asyncio.to_thread(self._find, request)
            await self._pins.pin(found)
            self._drop(request.name)
            self._loaded[request.name] = found

    def unload(self, name: str) -> None:
        if name not in self.adapters:
            raise Refusal(404, f"no adapter {reprlib.repr(name)} is loaded", "lora_name")
        self._drop(name)

    def unknown(self, name: str) -> Refusal:
        message = f"the model {reprlib.repr(name)} does not exist: use {self.names[0]!r}"
        return Refusal(404, message, "model")

    def _check_new(self, request: LoRARequest) -> None:
        name = request.name
        if name in self.names:
            raise FerruleError(f"{name!r} is the model's own name: choose another", "lora_name")
        if name in self.adapters and not request.load_inplace:
            message = f"an adapter {name!r} has already been loaded: rename it, or load it in place"
            raise FerruleError(message, "lora_name")
        if name not in self._loaded and len(self._loaded) == self._most:
            raise FerruleError(
                f"the adapter {name!r} is one more than max_served_loras={self._most}: "
                "go without another, or raise that"
            )

    def _find(self, request: LoRARequest) -> Found:
        """The files as they are now, and not as the engine may remember them."""
        try:
            return self._finder.find(replace(request, load_inplace=True))
        except FerruleError as error:
            raise Refusal(404, str(error), error.field) from None

    async def _resolve(self, name: str) -> Found:
        """Requests that come together ask the resolvers once."""
        async with self._resolving.setdefault(name, asyncio.Lock()):
            if name not in self._resolved:
                try:
                    found = await asyncio.to_thread(self._find, await self._ask(name))
                    await self._pins.pin(found)
                except FerruleError as error:
                    error.field = "model"
                    raise
                self._resolved[name] = found
                if len(self._resolved) > self._engine.max_cpu_loras:
                    self._pins.unpin(self._resolved.popitem(last=False)[1])
            self._resolved.move_to_end(name)
            return self._resolved[name]

    async def _ask(self, name: str) -> LoRARequest:
        for resolver in self._resolvers:
            if request := await resolver.resolve_lora(self._engine.model, name):
                return request
        raise self.unknown(name)

    def _drop(self, name: str) -> None:
        for table in self._loaded, self._resolved:
            if found := table.pop(name, None):
                self._pins.unpin(found)
