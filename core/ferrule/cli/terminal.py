"""Writes text that came from a user, a model or a plugin."""

import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Drops the control characters but tab and newline, even for a pipe: it may end on a screen."""
    return _CONTROLS.sub("", text)


def note(text: str) -> None:
    """For the person, and apart from the results."""
    print(printable(text), file=sys.stderr)


def complain(error: Exception) -> None:
    note(f"error: {error}")
