"""Replies that are a run of blocks: each thought, text or call opens, grows and closes."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ferrule.replies import Arguments, Call, Part
from ferrule.server.answer import Answer, Delta, Ending
from ferrule.server.protocols.base import Writer


@dataclass(slots=True)
class Block:
    kind: type[Part]
    """That of its pieces, so `Arguments` for a call."""
    index: int
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)


class BlocksWriter(Writer):
    """For one choice. A whole reply is put together as a stream is, so the two cannot differ."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self.ending: Ending | None = None
        """Known by the time that the last block closes, and not for those before it."""
        self.stop_reason: int | str | None = None
        self._has_begun = False
        self._block: Block | None = None

    @abstractmethod
    def begin(self) -> bytes:
        """The events before the first block."""

    @abstractmethod
    def open(self, block: Block) -> bytes: ...

    @abstractmethod
    def grow(self, block: Block, piece: str) -> bytes: ...

    @abstractmethod
    def close(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def reply(self) -> dict[str, Any]:
        """Of the blocks that have closed."""

    def whole(self, deltas: list[Delta]) -> object:
        (delta,) = deltas
        self.write(delta)
        return self.reply()

    def write(self, delta: Delta) -> bytes:
        events, block = [self.begin_once()], self._block
        for part in delta.parts:
            if block is None or type(part) is not block.kind:
                events.append(self._close())
                block = self._block = self._next_block(part)
                events.append(self.open(block))
            if not isinstance(part, Call):
                block.pieces.append(part.text)
                events.append(self.grow(block, part.text))
        if delta.ending:
            self.ending, self.stop_reason = delta.ending, delta.stop_reason
            events.append(self._close())
        return b"".join(events)

    def begin_once(self) -> bytes:
        if self._has_begun:
            return b""
        self._has_begun = True
        return self.begin()

    def _next_block(self, first: Part) -> Block:
        index = self._block.index + 1 if self._block else 0
        if isinstance(first, Call):
            return Block(Arguments, index, first.name, self.answer.new_call_id())
        return Block(type(first), index)

    def _close(self) -> bytes:
        return self.close(self._block, "".join(self._block.pieces)) if self._block else b""


def is_object(arguments: str) -> bool:
    """A call's arguments are no JSON object if they were cut short, or the model slipped."""
    try:
        return isinstance(msgspec.json.decode(arguments), dict)
    except (msgspec.DecodeError, RecursionError):
        return False
