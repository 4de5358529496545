"""From the forms of `StructuredOutputsParams` to the source of a grammar."""

import json
from typing import Any

import llguidance

from ferrule.errors import FerruleError, describe
from ferrule.sampling_params import StructuredOutputsParams

MAX_CHARACTERS = 2**20
MAX_DEPTH = 64

# Bounded, or a model that likes line breaks would never close its object.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"


def grammar_source(form: StructuredOutputsParams) -> str:
    if form.json is not None or form.json_object:
        spacing: dict[str, Any] = {"whitespace_pattern": form.whitespace_pattern or _WHITESPACE}
        if form.disable_any_whitespace:
            spacing = {"whitespace_flexible": False}
        return json.dumps(
            {"grammars": [{"json_schema": schema_of(form) | {"x-guidance": spacing}}]}
        )
    if form.choice is not None:
        kind, text = "choice", json.dumps(form.choice)
    else:
        kind, text = (
            ("grammar", form.grammar or "") if form.regex is None else ("regex", form.regex)
        )
    _check_size(text)
    try:
        return llguidance.grammar_from(kind, text)  # type: ignore[arg-type]
    except ValueError as error:
        raise FerruleError(describe(error)[:400]) from None


def check_schema(schema: object) -> None:
    """Holds it to the limits of depth and size."""
    level = [schema]
    for _ in range(MAX_DEPTH + 1):
        members = (each.values() if isinstance(each, dict) else each for each in _nested(level))
        if not (level := [member for each in members for member in each]):
            try:
                return _check_size(json.dumps(schema, allow_nan=False, ensure_ascii=False))
            except (TypeError, ValueError) as error:
                raise FerruleError(describe(error)) from None
        _check_size(level)
    raise FerruleError(f"it is nested more than {MAX_DEPTH} deep")


def schema_of(form: StructuredOutputsParams) -> dict[str, Any]:
    given = {"type": "object"} if form.json is None else form.json
    if isinstance(given, str):
        _check_size(given)
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise FerruleError(f"the schema is not JSON ({describe(error)})") from None
    if not isinstance(given, dict):
        raise FerruleError("a schema is a JSON object")
    check_schema(given)
    return _closed(given) if form.disable_additional_properties else given


def _closed(node: Any, is_schema: bool = True) -> Any:
    """A copy in which an object that lists its properties has no others."""
    if isinstance(node, list):
        return [_closed(item) for item in node]
    if not isinstance(node, dict):
        return node
    if not is_schema:
        return {name: _closed(schema) for name, schema in node.items()}
    by_name = "properties", "patternProperties", "$defs", "definitions"
    copy = {
        key: value if key in ("const", "enum") else _closed(value, key not in by_name)
        for key, value in node.items()
    }
    return {"additionalProperties": False} | copy if "properties" in node else copy


def _nested(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, dict | list | tuple)]


def _check_size(content: str | list[Any]) -> None:
    if len(content) > MAX_CHARACTERS:
        raise FerruleError(f"it is longer than {MAX_CHARACTERS} characters")
