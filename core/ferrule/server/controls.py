"""The routes that change what a server serves. Each exists only if its operator has said so."""

import os
from typing import Annotated, ClassVar

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Meta

from ferrule.errors import FerruleError
from ferrule.lora import LoRARequest
from ferrule.server import description
from ferrule.server.config import HttpConfig
from ferrule.server.exchange import json_response, receive_json
from ferrule.server.job import Name
from ferrule.server.protocols.base import B, Body, Unsupported, read_body
from ferrule.server.refusals import Refusal
from ferrule.server.service import Service

_Path = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


class LoadLoRAAdapterRequest(Body, kw_only=True):
    """Serves an adapter under a name, once it has been read and checked."""

    path: ClassVar[str] = "/v1/load_lora_adapter"

    lora_name: Name
    lora_path: _Path
    load_inplace: bool = False
    is_3d_lora_weight: Unsupported = None


class UnloadLoRAAdapterRequest(Body, kw_only=True):
    """Frees a name. Requests that are open finish with its adapter."""

    path: ClassVar[str] = "/v1/unload_lora_adapter"

    lora_name: Name


class UpdateWeightsRequest(Body, kw_only=True):
    """Replaces the weights with a folder's, or for null with those of the last checkpoint."""

    path: ClassVar[str] = "/update_weights"

    weights_path: _Path | None


def add_controls(app: FastAPI, service: Service, config: HttpConfig) -> list[type[Body]]:
    """Returns the bodies of the routes that it has added."""
    engine, kinds = service.pipeline.config, list[type[Body]]()
    if engine.enable_lora and config.loads_adapters:
        _add_adapters(app, service, config)
        kinds += LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
    if engine.enable_sleep_mode:
        _add_upkeep(app, service, config)
        kinds.append(UpdateWeightsRequest)
    return kinds


def _add_adapters(app: FastAPI, service: Service, config: HttpConfig) -> None:
    @app.post(LoadLoRAAdapterRequest.path, **description.operation(LoadLoRAAdapterRequest))
    async def load(request: Request) -> Response:
        body = await _read(LoadLoRAAdapterRequest, request, service, config)
        await service.catalogue.load(
            LoRARequest(body.lora_name, 1, body.lora_path, load_inplace=body.load_inplace)
        )
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post(UnloadLoRAAdapterRequest.path, **description.operation(UnloadLoRAAdapterRequest))
    async def unload(request: Request) -> Response:
        body = await _read(UnloadLoRAAdapterRequest, request, service, config)
        service.catalogue.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


def _add_upkeep(app: FastAPI, service: Service, config: HttpConfig) -> None:
    pipeline = service.pipeline

    @app.post("/sleep")
    async def sleep(request: Request, level: str = "1", mode: str = "abort") -> Response:
        """Frees the device's memory. Level 1 keeps the weights on the host, and 2 does not."""
        _check_origin(request, config)
        number = {"1": 1, "2": 2}.get(level, level)
        await pipeline.sleep(number, mode, lambda: Refusal(503, "the engine was put to sleep"))
        return json_response({"status": "sleeping", "level": number})

    @app.post("/wake_up")
    async def wake_up(
        request: Request, tags: Annotated[list[str] | None, Query()] = None
    ) -> Response:
        """All of it, or first the tag `weights` and later `kv_cache`."""
        _check_origin(request, config)
        await pipeline.wake_up(tags)
        status = "sleeping" if pipeline.condition.is_sleeping else "awake"
        return json_response({"status": status, "tags": tags})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        _check_origin(request, config)
        await pipeline.do("reset_prefix_cache")
        return Response()

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        pipeline.watch()
        return json_response({"is_sleeping": pipeline.condition.is_sleeping})

    @app.post(UpdateWeightsRequest.path, **description.operation(UpdateWeightsRequest))
    async def update_weights(request: Request) -> Response:
        folder = (await _read(UpdateWeightsRequest, request, service, config)).weights_path
        if folder and not await service.aside(os.path.isdir, folder):
            raise FerruleError(f"{folder!r} is not a folder on the server", "weights_path")
        await pipeline.update_weights(folder)
        return json_response({"status": "updated"})


async def _read(kind: type[B], request: Request, service: Service, config: HttpConfig) -> B:
    limits = service.config.max_body_bytes, config.client_timeout
    return read_body(kind, await receive_json(request.headers, request.receive, *limits))


def _check_origin(request: Request, config: HttpConfig) -> None:
    """A web page can post to any address without asking first, if it need bring no JSON."""
    origin, own = request.headers.get("origin"), f"{request.url.scheme}://{request.url.netloc}"
    if origin and not {origin, "*"} & {own, *(config.allowed_origins or ())}:
        raise Refusal(403, "a web page may call only if allowed_origins has it", "Origin")
