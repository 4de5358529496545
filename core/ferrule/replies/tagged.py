"""The usual layout: one text, which may begin with a thought in tags and may have calls in it."""

import re
from collections.abc import Callable, Sequence

from ferrule.replies.cursor import SPACE, Reading
from ferrule.replies.grammar import Otherwise, calls_grammar
from ferrule.replies.layout import Layout, Stage
from ferrule.replies.parts import Text, Thought, Tool
from ferrule.replies.prose import Parse, prose, release
from ferrule.replies.reader import NotACallError, Reader
from ferrule.replies.tool_format import ToolFormat

THINK, END_THINK = "<think>", "</think>"

_NEWLINES = re.compile(r"\n*")


class Tagged(Layout):
    """White space that frames thoughts and calls is dropped, and whatever fails to become a call
    comes out as text."""

    markers = (THINK, END_THINK)

    def __init__(self, format: ToolFormat) -> None:
        self._format, self.call_markers = format, format.markers

    def parse(self, reader: Reader, stage: Stage) -> Parse:
        if stage == "possible":
            yield from reader.skip_space()
        if stage == "open" or (stage == "possible" and (yield from reader.take(THINK))):
            yield from _drop_newlines(reader)
            yield from prose(reader, Thought, END_THINK, "\n")
            yield from reader.take(END_THINK)
            yield from _drop_newlines(reader)
        if not reader.offered:
            yield from _plain_answer(reader)
            return
        if self._format.bare and (yield from reader.skip_space()) == "{":
            yield from self._calls(reader)
        while (yield from prose(reader, Text, self._format.opener, SPACE)):
            yield from reader.take(self._format.opener)
            yield from self._calls(reader)

    def spell_call(self, name: str, arguments: str) -> str:
        format, (head, tail) = self._format, self._format.spell(name)
        return format.opener + format.before + head + arguments + tail + format.after

    def calls_grammar(
        self,
        tools: Sequence[Tool],
        *,
        single: bool,
        otherwise: Otherwise,
        token_id: Callable[[str], int | None],
    ) -> str:
        return calls_grammar(
            self._format, tools, single=single, otherwise=otherwise, token_id=token_id
        )

    def _calls(self, reader: Reader) -> Reading[None]:
        try:
            yield from self._format.read(reader)
        except NotACallError:
            reader.abandon_call()
            release(reader, Text, keep=SPACE)
        else:
            yield from reader.skip_space()
            reader.held.clear()


def _drop_newlines(reader: Reader) -> Reading[None]:
    yield from reader.span(_NEWLINES)
    reader.held.clear()


def _plain_answer(reader: Reader) -> Parse:
    while True:
        reader.advance(len(reader.text))
        release(reader, Text)
        yield Text, "", ""
