"""The OpenAPI description of the bodies, which FastAPI cannot derive from msgspec's types."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import msgspec
from fastapi import FastAPI

from ferrule.server.protocols.base import Body, Generative

_REFERENCE = "#/components/schemas/{name}"
_OBJECT = {"schema": {"type": "object"}}


def operation(kind: type[Body]) -> dict[str, Any]:
    """Arguments for the route's decorator."""
    streams: dict[str, Any] = {"text/event-stream": {}} if issubclass(kind, Generative) else {}
    schema = {"$ref": _REFERENCE.format(name=kind.__name__)}
    return {
        "name": kind.path.removeprefix("/v1").strip("/").replace("/", "_"),
        "description": inspect.getdoc(kind),
        "openapi_extra": {
            "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}
        },
        "responses": {
            200: {"content": {"application/json": _OBJECT} | streams},
            "4XX": {"description": "Refused", "content": {"application/json": _OBJECT}},
        },
    }


def complete(app: FastAPI, kinds: Sequence[type[Body]]) -> None:
    """Adds the schemas that the operations refer to, when the description is first asked for."""
    derive = app.openapi

    def describe() -> dict[str, Any]:
        _, schemas = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
        document = derive()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return document

    app.openapi = functools.cache(describe)  # type: ignore[method-assign]
