"""How a model thinks, as its tokenizer shows, and what that means for a grammar and a budget."""

from typing import ClassVar

from ferrule.config import ReasoningParser
from ferrule.errors import FerruleError
from ferrule.protocol import Thinking
from ferrule.replies import END_THINK, THINK, Stage, harmony, harmony_grammar
from ferrule.tokens.tokenizer import Tokenizer, single_id

Guided = tuple[str | None, Thinking | None]
"""The source of a request's grammar, and the thought that the worker must follow beside it."""

_TAIL = 8
"""A template's own `<think>` or `</think>` is among this many last tokens of a prompt."""
_HEADER = 16
"""And the name of a channel among this many last tokens of a header."""


class Tags:
    """A thought in `<think>` tags. The worker follows it, and holds the grammar back meanwhile."""

    marks: ClassVar[tuple[str, ...]] = (THINK, END_THINK)
    stop_ids: frozenset[int] = frozenset()

    def __init__(self, tokenizer: Tokenizer, ids: dict[str, int]) -> None:
        self._tokenizer, self._start_id, self.end_id = tokenizer, ids[THINK], ids[END_THINK]
        spellings = (tokenizer.encode(gap, add_special_tokens=False) for gap in ("\n", "\n\n"))
        self._gap_ids = tuple({each[-1] for each in spellings})

    def stage_after(self, prompt: list[int]) -> Stage:
        ending = self._tokenizer.decode(prompt[-_TAIL:]).rstrip()
        if ending.endswith(END_THINK):
            return "off"
        return "open" if ending.endswith(THINK) else "possible"

    def guide(
        self, prompt: list[int], grammar: str | None, budget: int | None, is_parted: bool
    ) -> Guided:
        """Where nothing will part the thought from the answer, a grammar binds from the start."""
        stage = self.stage_after(prompt)
        if stage == "off" or (budget is None and not is_parted):
            return grammar, None
        is_open = stage == "open"
        return grammar, Thinking(self._start_id, self.end_id, self._gap_ids, is_open, budget)


class Channels:
    """A thought in Harmony's analysis channel. The grammar is widened to follow it."""

    marks: ClassVar[tuple[str, ...]] = harmony.MARKS

    def __init__(self, tokenizer: Tokenizer, ids: dict[str, int]) -> None:
        self._tokenizer, self._marks = tokenizer, {id_: mark for mark, id_ in ids.items()}
        self.end_id = ids[harmony.END]
        self.stop_ids = frozenset({ids[harmony.RETURN], ids[harmony.CALL]})

    def stage_after(self, prompt: list[int]) -> Stage:
        """A prompt with no marks is plain text, and so is what follows it."""
        at = next((i for i in reversed(range(len(prompt))) if prompt[i] in self._marks), None)
        if at is None:
            return "off"
        if self._marks[prompt[at]] != harmony.MESSAGE:
            return "possible"
        header = self._tokenizer.decode(prompt[max(at - _HEADER, 0) : at])
        return "open" if header.endswith(f"{harmony.CHANNEL}analysis") else "off"

    def guide(
        self, prompt: list[int], grammar: str | None, budget: int | None, is_parted: bool
    ) -> Guided:
        """A grammar always waits for the answer, as the model cannot write one without a header."""
        if (stage := self.stage_after(prompt)) != "off":
            return harmony_grammar.with_thought(grammar, stage, budget), None
        if grammar and harmony_grammar.holds_calls(grammar):
            raise FerruleError("no call can follow a prompt that ends within the final answer")
        return grammar, None


def thoughts_of(
    tokenizer: Tokenizer | None, parser: ReasoningParser, vocab_size: int
) -> Tags | Channels | None:
    """None if the model does not think."""
    if parser == "none":
        return None
    named: type[Tags | Channels] = Channels if parser == "openai_gptoss" else Tags
    for kind in (Channels, Tags) if parser == "auto" else (named,):
        found = {mark: single_id(tokenizer, mark) for mark in kind.marks if tokenizer is not None}
        ids = {mark: id_ for mark, id_ in found.items() if id_ is not None and id_ < vocab_size}
        if len(ids) == len(kind.marks):
            return kind(tokenizer, ids)
    if parser != "auto":
        raise FerruleError(
            f"reasoning_parser={parser!r} needs {', '.join(named.marks)} among the tokenizer's "
            "added tokens: leave it out"
        )
    return None
