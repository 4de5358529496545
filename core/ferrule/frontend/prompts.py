"""From a prompt, in any of vLLM's forms, to checked token ids."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from ferrule.checks import checked
from ferrule.errors import FerruleError, describe
from ferrule.protocol import Ints, Limits
from ferrule.tokens.tokenizer import Tokenizer

# Text with more characters than this for each token of the context is refused untokenised.
MAX_CHARACTERS_A_TOKEN = 32


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt


class Prompt(NamedTuple):
    text: str | None
    token_ids: Ints
    as_list: list[int]
    cache_salt: str | None


def as_batch(prompts: object) -> Sequence[object]:
    """One prompt or several, as several."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [prompts]
    batch = list(prompts)
    return [batch] if batch and isinstance(batch[0], int | np.integer) else batch


class PromptReader:
    def __init__(self, tokenizer: Tokenizer | None, limits: Limits) -> None:
        self._tokenizer, self._limits = tokenizer, limits

    def read(self, prompt: object, tokenization: Mapping[str, Any]) -> Prompt:
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        given = {key: value for key, value in prompt.items() if value is not None}
        if unknown := given.keys() - TokensPrompt.__annotations__.keys():
            raise FerruleError(f"a prompt cannot have {unknown.pop()!r}: leave it out")
        text = checked("prompt", given.get("prompt"), str | None)
        salt = checked("cache_salt", given.get("cache_salt"), str | None)
        if "prompt_token_ids" in given:
            token_ids = given["prompt_token_ids"]
        elif text is not None:
            token_ids = self.encode(text, tokenization)
        else:
            raise FerruleError("a prompt needs text or prompt_token_ids")
        return Prompt(text, *self._checked(token_ids), salt)

    def encode(self, text: str, options: Mapping[str, Any]) -> list[int]:
        if self._tokenizer is None:
            raise FerruleError("with skip_tokenizer_init there is no tokenizer: give token ids")
        too_long = len(text) > MAX_CHARACTERS_A_TOKEN * max(self._limits.max_model_len, 1024)
        if too_long and not options.get("truncation"):
            raise self._too_long(f"{len(text)} characters")
        try:
            text.encode()
            token_ids: list[int] = self._tokenizer.encode(text, **{"verbose": False, **options})
        except (TypeError, ValueError) as error:
            raise FerruleError(f"the prompt cannot be tokenised: {describe(error)}") from None
        return token_ids

    def _checked(self, given: Any) -> tuple[Ints, list[int]]:
        try:
            if len(given) >= self._limits.max_model_len:
                raise self._too_long(f"{len(given)} tokens")
            listed = given.tolist() if hasattr(given, "tolist") else list(given)
            # The quickest conversion, and the only one that refuses 1.5.
            token_ids = np.frombuffer(struct.pack(f"{len(listed)}q", *listed), np.int64)
        except (TypeError, struct.error) as error:
            raise FerruleError(f"a prompt is text or a list of token ids ({error})") from None
        if not len(token_ids):
            raise FerruleError("the prompt is empty: give it at least one token")
        extremes = int(token_ids.min()), int(token_ids.max())
        check_token_ids("the prompt", extremes, self._limits.vocab_size)
        return token_ids.astype(np.int32), listed

    def _too_long(self, size: str) -> FerruleError:
        return FerruleError(
            f"the prompt has {size}, which leaves no room for an answer within max_model_len="
            f"{self._limits.max_model_len}: shorten it, or raise max_model_len"
        )


def check_token_ids(what: str, token_ids: Sequence[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise FerruleError(
                f"{what} has token id {token_id}, but the model's ids are 0 to {vocab_size - 1}"
            )
