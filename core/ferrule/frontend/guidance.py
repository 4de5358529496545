"""What will guide a request's tokens: its grammar, and the thought that may come first."""

import functools
from collections.abc import Set
from typing import Literal

import msgspec

from ferrule.config import ReasoningParser
from ferrule.errors import FerruleError, describe
from ferrule.frontend.prompts import Prompt
from ferrule.protocol import Thinking
from ferrule.replies import END_THINK, THINK
from ferrule.sampling_params import SamplingParams
from ferrule.tokens.grammars import Alphabet, Grammars
from ferrule.tokens.structures import grammar_source
from ferrule.tokens.tokenizer import Tokenizer, single_id

Stage = Literal["off", "possible", "open"]

_TAIL = 8
"""A template's own `<think>` or `</think>` is among this many last tokens of a prompt."""


class Guidance:
    def __init__(
        self, tokenizer: Tokenizer | None, parser: ReasoningParser, size: int, eos: Set[int]
    ) -> None:
        self._tokenizer, self._parser, self._size, self._eos = tokenizer, parser, size, eos
        self.marks = None if tokenizer is None or parser == "none" else _marks(tokenizer, size)
        """None if the model does not think."""
        if parser not in ("auto", "none") and not self.marks:
            raise FerruleError(
                f"reasoning_parser={parser!r} needs {THINK} and {END_THINK} among the tokenizer's "
                "added tokens: leave it out"
            )

    @functools.cached_property
    def grammars(self) -> Grammars:
        """Takes up to a second to make."""
        if self._tokenizer is None:
            raise FerruleError("it needs a tokenizer: leave out skip_tokenizer_init")
        try:
            return Grammars(Alphabet.of(self._tokenizer, self._size, self._eos))
        except (AttributeError, ValueError) as error:
            raise FerruleError(f"it cannot use this tokenizer ({describe(error)})") from None

    def of(
        self, prompt: Prompt, params: SamplingParams, is_chat: bool
    ) -> tuple[str | None, Thinking | None]:
        """Where nothing will part the thought from the answer, a grammar binds from the start."""
        budget, grammar = params.thinking_token_budget, None
        if budget is not None and not self.marks:
            message = f"thinking_token_budget needs a model that thinks in {THINK} tags"
            raise FerruleError(message, "thinking_token_budget")
        if params.structured_outputs:
            try:
                self.grammars.check(grammar := grammar_source(params.structured_outputs))
            except (FerruleError, UnicodeError) as error:
                raise FerruleError(f"structured_outputs: {error}", "structured_outputs") from None
        is_parted = is_chat or self._parser != "auto"
        if not self.marks or (budget is None and not (grammar and is_parted)):
            return grammar, None
        stage = self.stage_after(prompt)
        thinking = msgspec.structs.replace(self.marks, is_open=stage == "open", budget=budget)
        return grammar, None if stage == "off" else thinking

    def stage_after(self, prompt: Prompt) -> Stage:
        """Whether the prompt has closed a thought, has opened one, or leaves that to the model."""
        if not self.marks or self._tokenizer is None:
            return "off"
        ending = self._tokenizer.decode(prompt.as_list[-_TAIL:]).rstrip()
        return (
            "open"
            if ending.endswith(THINK)
            else "off"
            if ending.endswith(END_THINK)
            else "possible"
        )


def _marks(tokenizer: Tokenizer, vocab_size: int) -> Thinking | None:
    start, end = single_id(tokenizer, THINK), single_id(tokenizer, END_THINK)
    if start is None or end is None or max(start, end) >= vocab_size:
        return None
    spellings = (tokenizer.encode(gap, add_special_tokens=False) for gap in ("\n", "\n\n"))
    return Thinking(start, end, tuple({ids[-1] for ids in spellings}))
