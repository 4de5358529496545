"""Splits a reply into thoughts, text and calls as it streams."""

from collections.abc import Sequence

from ferrule.replies.layout import Layout, Stage
from ferrule.replies.parts import Part, Tool
from ferrule.replies.reader import Reader


class ReplyParser:
    """Parses one reply. However it is cut into pieces, the parts add up to the same.

    With no `tools`, no calls are looked for; with `single`, only the first is reported.
    """

    def __init__(
        self, layout: Layout, stage: Stage, tools: Sequence[Tool] = (), single: bool = False
    ) -> None:
        self._reader = Reader({tool.name for tool in tools}, single)
        self._parse = layout.parse(self._reader, stage)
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
