"""Splits a reply into thoughts, text and calls as it streams."""

import re
from collections.abc import Generator, Sequence
from typing import Literal

from ferrule.replies.cursor import SPACE, Reading
from ferrule.replies.parts import Part, Text, Thought, Tool
from ferrule.replies.reader import NotACallError, Reader
from ferrule.replies.tool_format import ToolFormat

THINK, END_THINK = "<think>", "</think>"

_NEWLINES = re.compile(r"\n*")
_Shortcut = tuple[type[Text] | type[Thought], str, str]
"""What a parse offers when it pauses in prose with nothing held: the kind of part, the first
character of the marker that it waits for, and the characters that may frame that marker."""
_Parse = Generator[_Shortcut | None, None, None]


class ReplyParser:
    """Parses one reply. However it is cut into pieces, the parts add up to the same.

    `thinking` is "open" if the prompt ended inside a thought, "possible" if the reply may begin
    with one, and "off" if `<think>` is ordinary text. With no `format`, no calls are looked for;
    with `single`, only the first is reported. White space that frames thoughts and calls is
    dropped, and whatever fails to become a call comes out as text.
    """

    def __init__(
        self,
        thinking: Literal["off", "possible", "open"],
        format: ToolFormat | None,
        tools: Sequence[Tool] = (),
        single: bool = False,
    ) -> None:
        self._reader = Reader({tool.name for tool in tools}, single)
        self._parse = _reply(self._reader, thinking, format)
        self._shortcut = next(self._parse)

    @property
    def calls_are_whole(self) -> bool:
        """After `finish`: whether no call was cut short."""
        return self._reader.calls_are_whole

    def feed(self, text: str) -> list[Part]:
        """Returns the parts that are now certain. None is empty."""
        if self._shortcut and text:
            kind, initial, frame = self._shortcut
            if not initial or (initial not in text and text[-1] not in frame):
                return [kind(text)]
        self._reader.add(text)
        return self._resume()

    def finish(self) -> list[Part]:
        """Lets out whatever was held back."""
        self._reader.ended = True
        return self._resume()

    def _resume(self) -> list[Part]:
        self._shortcut = next(self._parse, None)
        return self._reader.drain()


def _reply(reader: Reader, thinking: str, format: ToolFormat | None) -> _Parse:
    if thinking == "possible":
        yield from reader.skip_space()
    if thinking == "open" or (thinking == "possible" and (yield from reader.take(THINK))):
        yield from _drop_newlines(reader)
        yield from _prose(reader, Thought, END_THINK, "\n")
        yield from _drop_newlines(reader)
    if format is None:
        yield from _plain_answer(reader)
        return
    if format.bare and (yield from reader.skip_space()) == "{":
        yield from _calls(reader, format)
    while (yield from _prose(reader, Text, format.opener, SPACE)):
        yield from _calls(reader, format)


def _drop_newlines(reader: Reader) -> Reading[None]:
    yield from reader.span(_NEWLINES)
    reader.held.clear()


def _plain_answer(reader: Reader) -> _Parse:
    while True:
        reader.advance(len(reader.text))
        _release(reader, Text, keep="")
        yield Text, "", ""


def _calls(reader: Reader, format: ToolFormat) -> Reading[None]:
    try:
        yield from format.read(reader)
    except NotACallError:
        reader.abandon_call()
        _release(reader, Text, keep=SPACE)
    else:
        yield from reader.skip_space()
        reader.held.clear()


def _prose(
    reader: Reader, kind: type[Text] | type[Thought], marker: str, frame: str
) -> Generator[_Shortcut | None, None, bool]:
    """Lets out text up to `marker`, and says if it came. The marker and its frame stay held."""
    while True:
        found = reader.text.find(marker, reader.at)
        end = found if found >= 0 else _certain_end(reader, marker)
        if reader.advance(end - reader.at).strip(frame):
            _release(reader, kind, keep=frame)
        if found >= 0:
            reader.advance(len(marker))
            return True
        if reader.ended:
            _release(reader, kind, keep="")
            return False
        yield None if reader.held or end < len(reader.text) else (kind, marker[0], frame)


def _certain_end(reader: Reader, marker: str) -> int:
    """Where the text so far could be turning into `marker`, or else its end."""
    text = reader.text
    if not reader.ended:
        for start in range(max(reader.at, len(text) - len(marker) + 1), len(text)):
            if marker.startswith(text[start:]):
                return start
    return len(text)


def _release(reader: Reader, kind: type[Text] | type[Thought], keep: str) -> None:
    """Lets out what is held, but for any characters of `keep` at its end."""
    held = "".join(reader.held)
    text = held.rstrip(keep)
    reader.emit(kind, text)
    reader.held = [held[len(text) :]] if text != held else []
