"""What will guide a request's tokens: its grammar, and the thought that may come first."""

import functools
from collections.abc import Set

from ferrule.config import ReasoningParser
from ferrule.errors import FerruleError, describe
from ferrule.frontend.prompts import Prompt
from ferrule.frontend.thoughts import thoughts_of
from ferrule.protocol import Thinking
from ferrule.replies import THINK
from ferrule.sampling_params import SamplingParams
from ferrule.tokens.grammars import Alphabet, Grammars
from ferrule.tokens.structures import grammar_source
from ferrule.tokens.tokenizer import Tokenizer


class Guidance:
    def __init__(
        self, tokenizer: Tokenizer | None, parser: ReasoningParser, size: int, eos: Set[int]
    ) -> None:
        self.thoughts = thoughts_of(tokenizer, parser, size)
        """None if the model does not think."""
        self._more_eos = self.thoughts.stop_ids - eos if self.thoughts else frozenset()
        self._tokenizer, self._size, self._eos = tokenizer, size, eos | self._more_eos
        self._is_named = parser != "auto"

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
        """Also adds to `params` the tokens that end a reply, if the checkpoint leaves any out."""
        budget, grammar = params.thinking_token_budget, None
        if budget is not None and not self.thoughts:
            message = f"thinking_token_budget needs a model that thinks, in {THINK} tags or Harmony"
            raise FerruleError(message, "thinking_token_budget")
        try:
            if params.structured_outputs:
                self.grammars.check(grammar := grammar_source(params.structured_outputs))
            thinking = None
            if self.thoughts and (grammar or budget is not None):
                is_parted = is_chat or self._is_named
                grammar, thinking = self.thoughts.guide(prompt.as_list, grammar, budget, is_parted)
                if grammar:
                    self.grammars.check(grammar)
        except (FerruleError, UnicodeError) as error:
            field = "structured_outputs" if params.structured_outputs else "thinking_token_budget"
            raise FerruleError(f"{field}: {error}", field) from None
        if self._more_eos and (grammar or not params.ignore_eos):
            params.stop_token_ids = [*(params.stop_token_ids or ()), *self._more_eos]
        return grammar, thinking
