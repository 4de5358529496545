"""Lets out running text as it arrives, up to a marker."""

from collections.abc import Generator

from ferrule.replies.parts import Text, Thought
from ferrule.replies.reader import Reader

Kind = type[Text] | type[Thought]
Shortcut = tuple[Kind, str, str]
"""What a parse offers when it pauses in prose with nothing held: the kind of part, the first
character of the marker that it waits for, and the characters that may frame that marker."""
Parse = Generator[Shortcut | None, None, None]


def prose(
    reader: Reader, kind: Kind, marker: str, frame: str = ""
) -> Generator[Shortcut | None, None, bool]:
    """Lets out text up to `marker`, and says if it came. It is left unread, and its frame held."""
    while True:
        found = reader.text.find(marker, reader.at)
        end = found if found >= 0 else _certain_end(reader, marker)
        if reader.advance(end - reader.at).strip(frame):
            release(reader, kind, keep=frame)
        if found >= 0:
            return True
        if reader.ended:
            release(reader, kind)
            return False
        yield None if reader.held or end < len(reader.text) else (kind, marker[0], frame)


def release(reader: Reader, kind: Kind, keep: str = "") -> None:
    """Lets out what is held, but for any characters of `keep` at its end."""
    held = "".join(reader.held)
    text = held.rstrip(keep)
    reader.emit(kind, text)
    reader.held = [held[len(text) :]] if text != held else []


def _certain_end(reader: Reader, marker: str) -> int:
    """Where the text so far could be turning into `marker`, or else its end."""
    text = reader.text
    if not reader.ended:
        for start in range(max(reader.at, len(text) - len(marker) + 1), len(text)):
            if marker.startswith(text[start:]):
                return start
    return len(text)
