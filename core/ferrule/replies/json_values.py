"""Finds where a JSON value ends, and hands on its text as it arrives. Nothing is validated."""

import json
import re
from collections.abc import Callable

from ferrule.replies.cursor import Cursor, Reading

Sink = Callable[[str], object]

_SCALAR = re.compile(r"[\w.+-]*")
_UNESCAPED = re.compile(r'[^"\\]*')
_QUOTED = re.compile(r'[^"\\]*(?:\\.[^"\\]*)*', re.DOTALL)
_UNQUOTED = re.compile(r'[^"{}\[\]<`]*')
_ESCAPE = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u[0-9a-f]{4}|\\.", re.I)
_HIGH_SURROGATE = re.compile(r"\\ud[89ab]", re.I)


def copy_value(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """Hands on a value as it was written, and says whether it was complete.

    Outside strings, `<` and a backtick begin a closing tag or fence: the value was left open.
    """
    if (yield from cursor.peek()) not in ("{", "[", '"'):
        scalar = yield from cursor.span(_SCALAR)
        sink(scalar)
        return bool(scalar)
    depth, quoted = 0, False
    while True:
        sink(cursor.advance_over(_QUOTED if quoted else _UNQUOTED))
        mark = cursor.text[cursor.at : cursor.at + 1]
        if mark in ("", "\\"):  # the text so far ends here, perhaps inside an escape
            if cursor.ended:
                sink(cursor.advance(1))
                return False
            yield
            continue
        if mark in "<`":
            return False
        sink(cursor.advance(1))
        if mark == '"':
            quoted = not quoted
        else:
            depth += 1 if mark in "{[" else -1
        if not depth and not quoted:
            return True


def decode_string(cursor: Cursor, sink: Sink) -> Reading[bool]:
    """Hands on what a string stands for, and says whether there was a complete one."""
    if not (yield from cursor.take('"')):
        return False
    while True:
        sink(cursor.advance_over(_UNESCAPED))
        mark = yield from cursor.peek()
        if mark == "\\":
            sink((yield from _decode_escape(cursor)))
        elif mark in ('"', ""):
            return bool(cursor.advance(1))


def read_string(cursor: Cursor) -> Reading[str | None]:
    pieces: list[str] = []
    return "".join(pieces) if (yield from decode_string(cursor, pieces.append)) else None


def _decode_escape(cursor: Cursor) -> Reading[str]:
    """One that JSON lacks stays as it is. Half a surrogate pair has no UTF-8, so is replaced."""
    ahead = yield from cursor.peek(2)
    if ahead == "\\u":
        ahead = yield from cursor.peek(6)
    if _HIGH_SURROGATE.match(ahead):
        ahead = yield from cursor.peek(12)
    match = _ESCAPE.match(ahead)
    escape = cursor.advance(match.end() if match else 1)
    try:
        character: str = json.loads(f'"{escape}"')
    except ValueError:
        return escape
    return "\ufffd" if "\ud800" <= character <= "\udfff" else character
