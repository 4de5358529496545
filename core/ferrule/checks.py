"""Holds a record's fields to their annotations, so that each limit is declared once."""

import difflib
import functools
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta

from ferrule.errors import FerruleError

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Record = TypeVar("Record", bound=msgspec.Struct)

_fields = functools.cache(msgspec.structs.fields)


def check_fields(record: msgspec.Struct) -> None:
    """Replaces each field with a checked copy, or raises an error that names the field."""
    for field in _fields(type(record)):
        value = getattr(record, field.name)
        if value is not field.default:
            setattr(record, field.name, checked(field.name, value, field.type))


def read_record(cls: type[Record], given: Mapping[str, Any]) -> Record:
    """From the entries that name one of its fields. The others are passed over."""
    if missing := [f.name for f in _fields(cls) if f.required and f.name not in given]:
        raise FerruleError(f"it lacks {', '.join(missing)}")
    record = cls(**{name: given[name] for name in cls.__struct_fields__ if name in given})
    check_fields(record)
    return record


def read_declared(cls: type[Record], settings: Mapping[str, Any], **more: object) -> Record:
    """For a record with `aliases`, other names for its fields, and `fixed`: fields that it does
    not read, each with the values that change nothing."""
    declared: Any = cls
    for name, values in declared.fixed.items():
        if (value := settings.get(name)) is not None and value not in values:
            raise FerruleError(f"{name}={reprlib.repr(value)} is not supported")
    renamed = {ours: settings[name] for name, ours in declared.aliases.items() if name in settings}
    return read_record(cls, {**renamed, **settings, "settings": settings, **more})


def known_only(
    cls: type, given: Mapping[str, Any], absent: Mapping[str, tuple[object, ...]]
) -> dict[str, Any]:
    """The entries that are fields of a record. Of the others, only those that leave one of vLLM's
    `absent` features off are let pass."""
    fields: tuple[str, ...] = cls.__struct_fields__  # type: ignore[attr-defined]
    for name in given.keys() - fields:
        if name not in absent:
            close = difflib.get_close_matches(name, fields, 1, 0.75)
            remedy = f"did you mean {close[0]!r}?" if close else "leave it out"
            raise FerruleError(f"ferrule has no option {name!r}: {remedy}")
        refuse_unless_off(name, given[name], absent[name])
    return {name: value for name, value in given.items() if name in fields}


def refuse_unless_off(name: str, value: object, off: tuple[object, ...]) -> None:
    if value not in off:
        message = f"ferrule does not support {name}={reprlib.repr(value)}: leave it out"
        raise FerruleError(message, name)


def checked(name: str, value: object, annotation: Any) -> Any:
    """Numbers and arrays from numpy or torch count as Python's own, and 1e9 as an integer."""
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        try:
            return msgspec.convert(_plain(value), annotation)
        except msgspec.ValidationError as error:
            cause = str(error).replace("`", "").replace("null", "None")
    if choices := _choices(annotation):
        cause = f"{cause}; use one of {', '.join(map(repr, choices))}"
    cause = cause[0].lower() + cause[1:]
    raise FerruleError(f"{name}={reprlib.repr(value)} is not valid: {cause}", name)


def _plain(value: Any) -> object:
    if isinstance(value, list | tuple | set | range):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _choices(annotation: Any) -> list[object]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]
