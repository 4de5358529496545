"""The steps from which a format's parse is put together, and the parts that they give."""

import itertools
import operator
import re
from collections.abc import Collection

from ferrule.replies.cursor import Cursor, Reading
from ferrule.replies.json_values import Sink, copy_value, decode_string, read_string
from ferrule.replies.parts import Arguments, Call, Part

ARGUMENT_KEYS = ("arguments", "parameters")
BARE_NAME = re.compile(r"[^\n\[{<]*")
"""What a name can hold in a format that does not quote it."""


class NotACallError(Exception):
    """Ends a format's parse. All that was read since the last call comes out as text."""


class Reader(Cursor):
    """A cursor over one reply, which also gathers its parts."""

    def __init__(self, offered: Collection[str], single: bool) -> None:
        super().__init__()
        self.offered = offered
        self.calls_are_whole = True
        self._single = single
        self._num_calls = 0
        self._has_arguments = False
        self._pieces: list[tuple[type[Part], str]] = []

    def expect(self, literal: str) -> Reading[None]:
        """Passes over white space and `literal`, without which this is no call."""
        yield from self.skip_space()
        if not (yield from self.take(literal)):
            raise NotACallError

    def discard(self, *literals: str) -> Reading[None]:
        """Within or after a call: drops white space, and each literal in turn if it is there."""
        for literal in literals:
            yield from self.skip_space()
            if not (yield from self.take(literal)) and self.ends_within(literal):
                self.advance(len(literal))
        self.held.clear()

    def bare_name(self) -> Reading[str]:
        """Reads a name without quotes. Several words count only as an offered tool's name."""
        yield from self.skip_space()
        name = (yield from self.span(BARE_NAME)).strip()
        if not (yield from self.peek()) or (len(name.split()) != 1 and name not in self.offered):
            raise NotACallError
        return name

    def begin_call(self, name: str) -> None:
        """Reports a call. What was read up to here was its framing."""
        self.held.clear()
        self._num_calls += 1
        self._has_arguments = False
        if not self._is_surplus():
            self._pieces.append((Call, name))

    def add_arguments(self, text: str) -> None:
        """Reports more of the call's JSON arguments."""
        if not self._has_arguments:
            text = text.lstrip()
            self._has_arguments = bool(text)
        if not self._is_surplus():
            self.emit(Arguments, text)

    def end_call(self, whole: bool) -> None:
        """Ends the call, which gets `{}` if it is whole and had no arguments."""
        self.held.clear()
        if whole and not self._has_arguments:
            self.add_arguments("{}")
        if not whole and not self._is_surplus():
            self.calls_are_whole = False

    def json_arguments(self) -> Reading[None]:
        """Reads the arguments of the call that has begun, if it has any, and ends it."""
        first = yield from self.skip_space()
        if first in ("{", '"'):
            self.end_call((yield from self._arguments(self.add_arguments)))
        else:
            self.end_call(whole=bool(first))

    def json_call(self, doubtful: bool = False) -> Reading[None]:
        """Reads a whole call that is an object with a name and arguments, in either order.

        A `doubtful` object may just as well be an answer. It is a call only if it names an offered
        tool before it has any member that calls lack.
        """
        yield from self.expect("{")
        early: list[str] = []
        whole: bool | None = None  # None until the arguments have been read
        while (key := (yield from self._key())) != "name":
            if key in ARGUMENT_KEYS and whole is None:
                whole = yield from self._arguments(early.append)
            elif key is None or not (yield from self._other_member(key, doubtful)):
                raise NotACallError
        name = yield from read_string(self)
        if not name or (doubtful and name not in self.offered):
            raise NotACallError
        self.begin_call(name)
        self.add_arguments("".join(early))
        while whole is not False and (key := (yield from self._key())) is not None:
            if key in ARGUMENT_KEYS and whole is None:
                whole = yield from self._arguments(self.add_arguments)
            else:
                yield from self._other_member(key, doubtful=False)
        closed = yield from self.take("}")
        self.end_call(closed if whole is None else whole)

    def abandon_call(self) -> None:
        """Notes a `NotACallError`. At the end of a reply with calls, one more was under way."""
        if self.ended and self._num_calls and not self._single:
            self.calls_are_whole = False

    def emit(self, kind: type[Part], text: str) -> None:
        if text:
            self._pieces.append((kind, text))

    def drain(self) -> list[Part]:
        """The parts since the last time, with neighbours of one kind joined."""
        parts: list[Part] = []
        for kind, pieces in itertools.groupby(self._pieces, operator.itemgetter(0)):
            texts = [text for _, text in pieces]
            parts += map(Call, texts) if kind is Call else [kind("".join(texts))]
        self._pieces.clear()
        return parts

    def _is_surplus(self) -> bool:
        return self._single and self._num_calls > 1

    def _key(self) -> Reading[str | None]:
        """Moves to the value of an object's next member, if it has one."""
        yield from self.skip_space()
        yield from self.take(",")
        yield from self.skip_space()
        key = yield from read_string(self)
        yield from self.skip_space()
        if key is None or not (yield from self.take(":")):
            return None
        yield from self.skip_space()
        return key

    def _arguments(self, sink: Sink) -> Reading[bool]:
        if (yield from self.peek()) == '"':
            return (yield from decode_string(self, sink))
        return (yield from self.take("null")) or (yield from copy_value(self, sink))

    def _other_member(self, key: str, doubtful: bool) -> Reading[bool]:
        """Passes over a value, and says whether the object can still be a call."""
        if doubtful:
            return key == "type" and (yield from self.take('"function"'))
        return (yield from copy_value(self, lambda _: None))
