"""What a protocol is made of."""

import codecs
import functools
import re
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta

from ferrule.checks import refuse_unless_off
from ferrule.errors import FerruleError
from ferrule.frontend.intake import Intake
from ferrule.server.answer import Answer, Delta
from ferrule.server.conversations import Conversations
from ferrule.server.job import Job
from ferrule.server.refusals import Refusal

Unsupported = Annotated[Any, Meta(description="Not supported: refused, unless it is empty.")]
"""For a field that would change the answer. A field that is not declared at all is ignored."""

B = TypeVar("B", bound="Body")


class Body(msgspec.Struct, kw_only=True):
    """A request's JSON. The docstrings and annotations make the OpenAPI description."""

    path: ClassVar[str]


class Query(Body, kw_only=True):
    model: str | None = None

    def reply(self, intake: Intake, conversations: Conversations) -> object:
        """The response, for a request that needs no engine."""
        raise NotImplementedError


class Generative(Body, kw_only=True):
    own_names: ClassVar[dict[str, str]] = {}
    """The protocol's fields, by the names that the engine's errors have for them."""

    model: str | None = None
    stream: bool | None = False

    def job(self) -> Job:
        raise NotImplementedError

    def writer(self, answer: Answer) -> "Writer":
        raise NotImplementedError

    def in_own_terms(self, error: FerruleError) -> FerruleError:
        if not (field := self.own_name(error.field)) or field == error.field:
            return error
        return FerruleError(f"{field}: {str(error).removeprefix(f'{error.field}: ')}", field)

    def own_name(self, field: str | None) -> str | None:
        return self.own_names.get(field or "", field)


class Writer(ABC):
    """Writes one answer: with `whole`, or as a stream of server-sent events with the others."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> object:
        """From one delta for each choice, in order."""

    @abstractmethod
    def write(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def end(self) -> bytes: ...

    @abstractmethod
    def fail(self, refusal: Refusal) -> bytes:
        """In place of `end`."""


def event(data: object, name: str | None = None) -> bytes:
    """JSON has no raw line breaks, so no text can end an event early."""
    head = b"event: %b\n" % name.encode() if name else b""
    return b"%bdata: %b\n\n" % (head, msgspec.json.encode(data))


def read_body(kind: type[B], data: bytes) -> B:
    try:
        body = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise _naming_the_field(str(error)) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise FerruleError(f"the request's body is not JSON in UTF-8: {error}") from None
    except RecursionError:
        raise FerruleError("the request's body is nested too deeply") from None
    for name in _unsupported(kind):
        refuse_unless_off(name, getattr(body, name), (None, False, "", [], {}))
    return body


@functools.cache
def _unsupported(kind: type[Body]) -> list[str]:
    return [field.name for field in msgspec.structs.fields(kind) if field.type is Unsupported]


def _naming_the_field(text: str) -> FerruleError:
    """msgspec ends its message with the path, as in "Expected `int` - at `$.tools[0].name`"."""
    cause, path = re.fullmatch(r"(.*?)(?: - at (?:`key` in )?`\$\.?([^`]*)`)?", text, re.S).groups()  # type: ignore[union-attr]
    if missing := re.match(r"Object missing required field `(\w+)`", cause):
        path, cause = f"{path}.{missing[1]}" if path else missing[1], "it is required"
    cause = (cause[0].lower() + cause[1:300]).replace("`", "")
    return FerruleError(f"{path or 'the request'} is not valid: {cause}", path or None)
