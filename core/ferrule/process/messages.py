"""What an engine's process and its parent say to each other: typed data, never a pickle."""

import logging
import struct
from collections.abc import Iterator
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe
from ferrule.protocol import Adapter, EngineOutput, Grammar, Limits, Load, Request
from ferrule.tokens.grammars import Alphabet

logger = logging.getLogger(__name__)

Message = TypeVar("Message")


class Start(Struct, tag=True):
    config: EngineConfig
    log_level: int


class Open(Struct, tag=True):
    """Comes before any request. With no alphabet, none will have a grammar."""

    alphabet: Alphabet | None


class Add(Struct, tag=True):
    """The samples of one prompt."""

    requests: list[Request]


class Abort(Struct, tag=True):
    request_ids: list[int]


class Pin(Struct, tag=True):
    """Read an adapter, and keep it until `Unpin`."""

    adapter: Adapter


class Unpin(Struct, tag=True):
    adapter: Adapter


class Sleep(Struct, tag=True):
    level: int


class Wake(Struct, tag=True):
    tags: list[str] | None


class Packed(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    start: int


class Parcel(Struct):
    """A file of tensors' bytes, and where each lies."""

    path: str
    contents: list[Packed]


class Update(Struct, tag=True):
    weights: str | Parcel | None


Action = (
    Literal["reset_prefix_cache", "start_profile", "stop_profile"] | Pin | Sleep | Wake | Update
)


class Do(Struct, tag=True):
    number: int
    action: Action


class Accepted(Struct, tag=True):
    """There is a platform and a model that it can run. The weights come next."""


class Loaded(Struct, tag=True):
    limits: Limits
    platform: str
    dtype: str


class Failed(Struct, tag=True):
    """By itself, the last word of the process."""

    cause: str
    is_users: bool
    field: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, FerruleError):
            return cls(describe(error), True, error.field)
        logger.error("The engine has failed.", exc_info=error)
        return cls(describe(error), False)

    def error(self) -> Exception:
        return FerruleError(self.cause, self.field) if self.is_users else RuntimeError(self.cause)


class Done(Struct, tag=True):
    """Answers `Open`, and the `Do` of this number."""

    number: int = -1
    failure: Failed | None = None


class Condition(Struct, tag=True):
    """Comes before and after each action that holds up the steps."""

    is_sleeping: bool = False
    obstacle: str | None = None
    """Why no step can run."""
    is_at_work: bool = False
    """On an action, which may take any time."""


class Report(Struct, tag=True):
    """Follows every step, and whatever else changes the load while there are none."""

    output: EngineOutput | None
    load: Load


Order = Start | Open | Add | Abort | Unpin | Do
Reply = Accepted | Loaded | Done | Condition | Report | Failed

_LENGTH = struct.Struct("<I")
_Array = tuple[Literal["int32", "float32"], list[int], bytes]


def framed(message: Order | Reply) -> bytes:
    body = msgspec.msgpack.encode(message, enc_hook=_encode)
    return _LENGTH.pack(len(body)) + body


class Frames(Generic[Message]):
    """Cuts a stream of bytes into messages. Anything else is a `msgspec.DecodeError`."""

    def __init__(self, kinds: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(kinds, dec_hook=_decode)
        self._buffer = bytearray()

    @property
    def wanted(self) -> int:
        """The bytes that would complete the next message, or its length, and go no further."""
        known = len(self._buffer) >= _LENGTH.size
        end = _LENGTH.size + (_LENGTH.unpack_from(self._buffer)[0] if known else 0)
        return min(end - len(self._buffer), 2**20)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def __iter__(self) -> Iterator[Message]:
        """Takes the messages that are whole."""
        buffer = self._buffer
        while len(buffer) >= _LENGTH.size:
            if len(buffer) < (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
                return
            body = buffer[_LENGTH.size : end]
            del buffer[:end]
            yield self._decoder.decode(body)


def _encode(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, Grammar):
        return value.source
    raise TypeError(f"a {type(value).__name__} cannot be sent to the engine's process")


def _decode(kind: type, value: object) -> object:
    if kind is Grammar:
        return Grammar(msgspec.convert(value, str))
    dtype, shape, data = msgspec.convert(value, _Array)
    return np.frombuffer(data, dtype).reshape(shape)
