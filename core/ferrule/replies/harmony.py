"""gpt-oss's layout, Harmony: a run of messages, whose headers say what each one is.

    <|channel|>analysis<|message|>THOUGHT<|end|>
    <|start|>assistant<|channel|>commentary<|message|>PREAMBLE<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME<|message|>ARGUMENTS<|call|>

or, last, `<|channel|>final<|message|>ANSWER<|return|>`. The prompt has written the first role.
"""

import re
from collections.abc import Callable, Sequence

from ferrule.replies import harmony_grammar
from ferrule.replies.cursor import Reading
from ferrule.replies.grammar import Otherwise
from ferrule.replies.layout import Layout, Stage
from ferrule.replies.parts import Text, Thought, Tool
from ferrule.replies.prose import Kind, Parse, prose, release
from ferrule.replies.reader import Reader

MARKS = START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN = tuple(
    f"<|{word}|>" for word in ("start", "channel", "constrain", "message", "end", "call", "return")
)
ENDINGS = END, CALL, RETURN

_UNMARKED = re.compile(r"[^<]*")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)(functions\.)?([^\s<]+)")
_RUN_ON = re.compile(r"<\|channel\|>final\s+([^\s<].*)", re.DOTALL)


class Harmony(Layout):
    """No mark and no header comes out. A line break parts two messages of one kind."""

    names = ("openai",)
    """For `--tool-call-parser`."""
    markers = MARKS
    heeds_prompt = False

    def parse(self, reader: Reader, stage: Stage) -> Parse:
        kind: Kind = Thought if stage == "open" else Text
        seen: set[Kind] = set()
        if stage != "possible":
            seen.add(kind)
            yield from _body(reader, kind)
        while (yield from reader.skip_space()):
            if not ((yield from _next_mark(reader)) or (yield from reader.sees("to="))):
                release(reader, kind)  # text outside any message is not lost
                yield from _body(reader, kind)
            elif (header := (yield from _header(reader))) is None:
                continue
            elif isinstance(meaning := _meaning(header, reader), str):
                yield from _call(reader, meaning)
            else:
                kind = meaning
                reader.emit(kind, "\n" * (kind in seen))
                seen.add(kind)
                yield from _body(reader, kind)

    def spell_call(self, name: str, arguments: str) -> str:
        return f"{CHANNEL}commentary to=functions.{name} {CONSTRAIN}json{MESSAGE}{arguments}{CALL}"

    def calls_grammar(
        self,
        tools: Sequence[Tool],
        *,
        single: bool,
        otherwise: Otherwise,
        token_id: Callable[[str], int | None],
    ) -> str:
        """There is always a single call, as it ends the reply."""
        return harmony_grammar.of_calls(tools, otherwise)


def _meaning(header: str, reader: Reader) -> Kind | str:
    """The kind of a message's text, or the name of the tool that it calls.

    What is said to any other recipient, such as a built-in browser, is not for the user.
    """
    channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
    if recipient and reader.offered and (recipient[1] or recipient[2] in reader.offered):
        return recipient[2]
    name = channel[1] if channel else ""
    return Thought if name == "analysis" or (recipient and name != "final") else Text


def _header(reader: Reader) -> Reading[str | None]:
    """None if no body follows. An answer that runs on from its header is let out here."""
    while (mark := (yield from _next_mark(reader))) not in (MESSAGE, *ENDINGS):
        reader.advance(len(mark or ""))
        if not (yield from _up_to_mark(reader)) and not mark:
            break
    header = "".join(reader.held)
    reader.advance(len(mark or ""))
    reader.held.clear()
    if mark == MESSAGE:
        return header
    if run_on := _RUN_ON.search(header):
        reader.emit(Text, run_on[1].partition("<|")[0])
    return None


def _body(reader: Reader, kind: Kind) -> Parse:
    """Lets out text up to a message's end, or to the next header if the end was left out."""
    while (yield from prose(reader, kind, "<|")):
        mark = yield from _next_mark(reader)
        if mark in (START, CHANNEL):
            return
        reader.advance(len(mark or "<"))
        reader.held.clear()
        reader.emit(kind, "" if mark else "<")
        if mark in ENDINGS:
            return


def _call(reader: Reader, name: str) -> Reading[None]:
    """JSON is read as such, as its strings may spell marks. Anything else is passed on as it is."""
    reader.begin_call(name)
    if (yield from reader.skip_space()) in ("{", '"', "") or (yield from _next_mark(reader)):
        yield from reader.json_arguments()
        yield from _up_to_mark(reader)
    else:
        reader.add_arguments((yield from _up_to_mark(reader)))
        reader.end_call(whole=False)
    reader.held.clear()


def _up_to_mark(reader: Reader) -> Reading[str]:
    pieces = [(yield from reader.span(_UNMARKED))]
    while not (yield from _next_mark(reader)) and reader.advance(1):
        pieces += "<", (yield from reader.span(_UNMARKED))
    return "".join(pieces)


def _next_mark(reader: Reader) -> Reading[str | None]:
    """The mark that comes next, if one does. It is left unread."""
    for mark in MARKS:
        if (yield from reader.sees(mark)):
            return mark
    return None
