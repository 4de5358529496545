"""A server's life: start, serve, drain and stop."""

import asyncio
import contextlib
import gc
import logging
import math
import socket
import time
from typing import cast

import uvicorn
import uvloop

from ferrule import __version__
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe
from ferrule.server import listener
from ferrule.server.app import import_middleware, make_app
from ferrule.server.config import HttpConfig, ServiceConfig
from ferrule.server.connection import Connection
from ferrule.server.keys import api_keys
from ferrule.server.refusals import Refusal
from ferrule.server.service import Service

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 2
"""For the errors of requests that were cut off to reach their clients."""


def serve(engine: EngineConfig, serving: ServiceConfig, http: HttpConfig) -> None:
    """Returns after SIGTERM or Ctrl-C, and raises `EngineDeadError` if the engine dies."""
    began = time.monotonic()
    tls, middleware = (
        listener.tls_context(http),
        list(map(import_middleware, http.middleware or ())),
    )
    with listener.bound(http) as bound, contextlib.closing(Service(engine, serving)) as service:
        config = uvicorn.Config(
            make_app(service, http, middleware),
            root_path=http.root_path,
            http=Connection,
            ws="none",
            lifespan="off",
            server_header=False,
            timeout_keep_alive=75,  # longer than clients and proxies keep an idle connection
            timeout_graceful_shutdown=math.ceil(http.shutdown_timeout) + _LAST_WORDS_SECONDS,
            log_level=http.uvicorn_log_level,
            access_log=not http.disable_uvicorn_access_log,
        )
        config.load()
        config.ssl = tls
        address = listener.address_of(bound, bool(tls))
        try:
            bound.listen(config.backlog)
        except OSError as error:
            raise FerruleError(f"cannot listen on {address}: {describe(error)}") from None
        gc.freeze()  # or each full collection would stall every stream to walk all that was loaded
        logger.info(_summary(service, http, bound, address, time.monotonic() - began))
        uvloop.run(_Server(config, service, http).serve([bound]))
        if service.pipeline.death:
            raise service.pipeline.death


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, http: HttpConfig) -> None:
        super().__init__(config)
        self._pipeline, self._http = service.pipeline, http

    async def on_tick(self, counter: int) -> bool:
        if self._pipeline.death:
            return True
        self._pipeline.watch()
        if counter % 10 == 0:  # of ten ticks a second
            for connection in list(self.server_state.connections):
                cast(Connection, connection).cut_if_stalled(self._http.client_timeout)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn stops listening, and waits for the open requests."""

        def cut_off() -> None:
            self._pipeline.close_all(lambda: Refusal(503, "the server is shutting down"))

        asyncio.get_running_loop().call_later(self._http.shutdown_timeout, cut_off)
        await super().shutdown(sockets)


def _summary(
    service: Service, http: HttpConfig, bound: socket.socket, address: str, seconds: float
) -> str:
    loaded, chats = service.pipeline.loaded, service.conversations
    limits, keys, waiting = loaded.limits, len(api_keys(http)), service.config.max_queued_requests
    reach = "this machine only" if listener.is_local(bound) else "anyone who can reach the address"
    tools = f"{chats.format.names[0]} format" if chats.format else "only if required or named"
    thoughts = "in <think> tags" if service.intake.guidance.thoughts else "none"
    if chats.is_harmony:
        tools = thoughts = "Harmony format"
    lines = {
        "Model": ", ".join(service.names),
        "Device": f"{loaded.platform}, in {loaded.dtype}",
        "Context": f"{limits.max_model_len:,} tokens",
        "KV cache": f"{limits.num_blocks * limits.block_size:,} tokens",
        "Requests": f"{limits.max_num_seqs:,} at once, and {waiting:,} waiting",
        "Chat": f"tool calls: {tools}; reasoning: {thoughts}" if chats.template else "no template",
        "Access": f"{keys} API key{'s' * (keys > 1)}" if keys else f"no API key; {reach}",
    }
    if service.pipeline.config.enable_lora:
        sources = [f"{len(service.catalogue.adapters)} loaded"]
        if folder := service.config.resolver_folder:
            sources.append(f"more from {folder}")
        if http.loads_adapters:
            sources.append("clients may load and unload them")
        lines["Adapters"] = "; ".join(sources)
    if service.pipeline.config.enable_sleep_mode:
        lines["Upkeep"] = "clients may put it to sleep, and replace its weights"
    table = "".join(f"\n  {name:<9} {text}" for name, text in lines.items())
    return f"ferrule {__version__} started in {seconds:.1f} s.{table}\nListening on {address}"
