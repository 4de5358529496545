"""From the forms of `StructuredOutputsParams` to the source of a grammar."""

import json
import re
from collections.abc import Callable
from typing import Any

import llguidance

from ferrule.errors import FerruleError, describe
from ferrule.sampling_params import StructuredOutputsParams

Schema = dict[str, Any]

MAX_CHARACTERS = 2**20
MAX_DEPTH = 64

# Bounded, or a model that likes line breaks would never close its object.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"
_SCHEMAS_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_FORMATS = {
    "date",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "time",
    "uri",
    "uuid",
}
_EXACT = 2**53 - 1  # llguidance holds bounds as floats
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_REAL_DATE = f"^({_YEAR}-(1|0[^2]|02-([01]|2[0-8]))|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"


def grammar_source(form: StructuredOutputsParams) -> str:
    if form.json is not None or form.json_object:
        spacing: dict[str, Any] = {"whitespace_pattern": form.whitespace_pattern or _WHITESPACE}
        if form.disable_any_whitespace:
            spacing = {"whitespace_flexible": False}
        schema = schema_of(form) | {"x-guidance": spacing}
        return json.dumps({"grammars": [{"json_schema": schema}]})
    if form.regex is not None:  # with \d and \w for ASCII alone, as in a schema's patterns
        kind, text = "lark", f"start: /{llguidance.regex_to_lark(form.regex, 'dw')}/"
    elif form.choice is not None:
        kind, text = "choice", json.dumps(form.choice)
    else:
        kind, text = "grammar", form.grammar or ""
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


def schema_of(form: StructuredOutputsParams) -> Schema:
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
    return enforceable(_rewritten(given, _closed) if form.disable_additional_properties else given)


def enforceable(schema: Schema) -> Schema:
    """A copy that llguidance can take, under which nothing new is valid."""
    return _rewritten(schema, _mended)


def _mended(node: Schema) -> Schema:
    if isinstance(format := node.get("format"), str) and format not in _FORMATS:
        del node["format"]  # by the standard it only describes
        if version := re.fullmatch("uuid([1-8])", format):  # pydantic's
            node = {"format": "uuid", "pattern": f"^.{{14}}{version[1]}.{{4}}[89ab]"} | node
    elif format in ("date", "date-time"):  # its own allow the year 0, and 29 February in any year
        node = {"pattern": _REAL_DATE} | node
    for key, tighter in ("minimum", max), ("maximum", min):  # such as those of a 64-bit integer
        if type(bound := node.get(key)) is int:
            node[key] = tighter(bound, -_EXACT if key == "minimum" else _EXACT)
    return node


def _closed(node: Schema) -> Schema:
    return {"additionalProperties": False} | node if "properties" in node else node


def _rewritten(node: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy, with the change made to each schema within it."""
    if isinstance(node, list):
        return [_rewritten(item, change) for item in node]
    if not isinstance(node, dict):
        return node
    copy = dict(node)
    for key, value in node.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            copy[key] = {name: _rewritten(schema, change) for name, schema in value.items()}
        elif key not in ("const", "enum"):
            copy[key] = _rewritten(value, change)
    return change(copy)


def _nested(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, dict | list | tuple)]


def _check_size(content: str | list[Any]) -> None:
    if len(content) > MAX_CHARACTERS:
        raise FerruleError(f"it is longer than {MAX_CHARACTERS} characters")
