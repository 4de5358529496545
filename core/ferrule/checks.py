"""Holds a record's fields to their annotations, so that each limit is declared once."""

import functools
import reprlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ferrule.errors import FerruleError

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]

_fields = functools.cache(msgspec.structs.fields)


def check_fields(record: msgspec.Struct) -> None:
    """Replaces each field with a checked copy, or raises an error that names the field."""
    for field in _fields(type(record)):
        value = getattr(record, field.name)
        if value is not field.default:
            setattr(record, field.name, checked(field.name, value, field.type))


def checked(name: str, value: object, annotation: Any) -> Any:
    try:
        return msgspec.convert(_plain(value), annotation)
    except msgspec.ValidationError as error:
        cause = str(error).replace("`", "").replace("Expected", "expected").replace("null", "None")
        raise FerruleError(f"{name}={reprlib.repr(value)} is not valid: {cause}") from None


def _plain(value: Any) -> object:
    """Numbers and arrays from numpy or torch count as Python's own."""
    if isinstance(value, list | tuple | set | range):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
