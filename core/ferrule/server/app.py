"""The routes, and the middleware around them."""

import inspect
import pkgutil
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ferrule import __version__
from ferrule.errors import FerruleError, describe
from ferrule.server import description
from ferrule.server.config import HttpConfig
from ferrule.server.controls import add_controls
from ferrule.server.exchange import Exchange, json_response, refusing
from ferrule.server.keys import LIVENESS, RequireKey, api_keys
from ferrule.server.protocols import BODIES
from ferrule.server.protocols.base import Generative, Query
from ferrule.server.refusals import Refusal
from ferrule.server.service import Service


def make_app(service: Service, config: HttpConfig, middleware: list[Any]) -> FastAPI:
    app = FastAPI(
        title="ferrule",
        version=__version__,
        openapi_url=None if config.disable_fastapi_docs else "/openapi.json",
        redoc_url=None,
        exception_handlers=dict.fromkeys([HTTPException, FerruleError, RuntimeError], _refuse),
    )
    for kind in BODIES:
        _add_protocol(app, service, kind, config.client_timeout)
    _add_models(app, service)
    _add_operations(app, service)
    description.complete(app, [*BODIES, *add_controls(app, service, config)])

    # Each wraps those before it. A browser's preflight has no key, so CORS goes outside.
    for each in middleware:
        add: Any = app.add_middleware if inspect.isclass(each) else app.middleware("http")
        add(each)
    if keys := api_keys(config):
        app.add_middleware(RequireKey, keys=keys)
    if config.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=config.allowed_methods or ["*"],
            allow_headers=config.allowed_headers or ["*"],
            allow_credentials=config.allow_credentials,
        )
    return app


def import_middleware(name: str) -> Any:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FerruleError(f"cannot import the middleware {name}: {describe(error)}") from None
    if not (inspect.isclass(found) or inspect.iscoroutinefunction(found)):
        raise FerruleError(f"the middleware {name} must be a class or an async function")
    return found


def _add_protocol(
    app: FastAPI, service: Service, kind: type[Generative | Query], patience: float
) -> None:
    @app.post(kind.path, **description.operation(kind))
    async def exchange() -> Response:
        return Exchange(service, kind, patience)


def _add_models(app: FastAPI, service: Service) -> None:
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "ferrule",
        "root": service.pipeline.config.model,
        "parent": None,
        "max_model_len": service.intake.limits.max_model_len,
    }

    def cards() -> dict[str, dict[str, Any]]:
        own = {name: {"id": name} | card for name in service.names}
        return own | {
            name: {"id": name}
            | card
            | {"root": lora.path, "parent": lora.base_model_name or service.names[0]}
            for name, lora in service.catalogue.adapters.items()
        }

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(cards().values())})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        if not (found := cards().get(name)):
            raise service.catalogue.unknown(name)
        return json_response(found)


def _add_operations(app: FastAPI, service: Service) -> None:
    pipeline = service.pipeline

    async def health() -> Response:
        """503 once the engine has died, or else 200 and why it takes no requests, if it doesn't."""
        pipeline.watch()
        return PlainTextResponse(pipeline.obstacle)

    for path in LIVENESS:
        app.get(path)(health)
    app.post("/ping", include_in_schema=False)(health)  # as SageMaker asks

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        content, media_type = service.monitor.exposition(request.headers.get("accept", ""))
        return Response(content, media_type=media_type)

    if pipeline.config.profiler_config:

        @app.post("/start_profile")
        async def start_profile() -> Response:
            await pipeline.do("start_profile")
            return Response()

        @app.post("/stop_profile")
        async def stop_profile() -> Response:
            await pipeline.do("stop_profile")
            return Response()


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if not isinstance(error, HTTPException):
        return refusing(Refusal.of(error), path)
    response = refusing(
        Refusal(error.status_code, f"{error.detail}: {request.method} {path}"), path
    )
    response.headers.update(error.headers or {})
    return response
