"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Lets out only text that can no longer turn out to be part of a stop string."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops, self._include = stops, include
        self._initials = {stop[0] for stop in stops}
        self._longest = max(map(len, stops), default=0)
        self._held = ""

    def add(self, piece: str, armed: bool) -> tuple[str, str | None]:
        """Returns the text to let out and, if `armed`, any stop string that ends it."""
        text, old = self._held + piece, len(self._held)
        if self._initials.isdisjoint(text):
            return text, None
        if armed:
            starts = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
            if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
                end, start, stop = min(found)
                self._held = ""
                return text[: end if self._include else start], stop
        tails = range(max(0, len(text) - self._longest + 1), len(text))
        cut = next((i for i in tails if self._begins_a_stop(text, i)), len(text))
        self._held = text[cut:]
        return text[:cut], None

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str, index: int) -> bool:
        if text[index] not in self._initials:
            return False
        tail = text[index:]
        return any(stop.startswith(tail) for stop in self._stops)
