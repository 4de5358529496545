"""Lets text that arrives in pieces be read as if it were whole."""

import re
from collections.abc import Generator
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
"""A step of a parse, to be run with `yield from`. It pauses until it has the text that it needs,
so its result never depends on where the text was cut."""

SPACE = " \t\r\n"
_SPACES = re.compile(f"[{SPACE}]*")


class Cursor:
    """Moves only forward, which keeps every parse linear in time."""

    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.ended = False
        self.held: list[str] = []
        """What has been passed over, and is not yet accounted for."""

    def add(self, piece: str) -> None:
        self.text, self.at = self.text[self.at :] + piece, 0

    def advance(self, count: int) -> str:
        passed = self.text[self.at : self.at + count]
        if passed:
            self.at += len(passed)
            self.held.append(passed)
        return passed

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters: fewer only at the end of the reply."""
        while len(self.text) - self.at < count and not self.ended:
            yield
        return self.text[self.at : self.at + count]

    def sees(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next."""
        while not self.text.startswith(literal, self.at):
            if self.ended or not self.ends_within(literal):
                return False
            yield
        return True

    def take(self, literal: str) -> Reading[bool]:
        """Passes over `literal` if it comes next."""
        if found := (yield from self.sees(literal)):
            self.advance(len(literal))
        return found

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """Passes over a run of characters. The pattern has the form `[...]*`."""
        pieces = [self.advance_over(run)]
        while self.at == len(self.text) and not self.ended:
            yield
            pieces.append(self.advance_over(run))
        return "".join(pieces)

    def skip_space(self) -> Reading[str]:
        """Passes over white space, and returns the next character, if there is one."""
        yield from self.span(_SPACES)
        return self.text[self.at : self.at + 1]

    def advance_over(self, run: re.Pattern[str]) -> str:
        """As `span`, within the text that has arrived."""
        match = run.match(self.text, self.at)
        return self.advance(match.end() - self.at) if match else ""

    def ends_within(self, literal: str) -> bool:
        """Whether all the text that has arrived and is unread could be the start of `literal`."""
        return len(self.text) - self.at < len(literal) and literal.startswith(self.text[self.at :])
