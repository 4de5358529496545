"""From a prompt, in any of vLLM's forms, to checked token ids."""

import struct
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import numpy as np

from ferrule.checks import Positive, checked, known_only, read_record
from ferrule.errors import FerruleError, describe
from ferrule.inputs import TokensPrompt
from ferrule.protocol import Ints, Limits
from ferrule.tokens.tokenizer import Tokenizer

# Text with more characters than this for each token of the context is refused untokenised.
# A short context counts as longer, so that users can count the tokens of what they must trim.
MAX_CHARACTERS_A_TOKEN = 32


class Tokenization(msgspec.Struct):
    """What `tokenization_kwargs` may hold."""

    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    truncation: bool = False
    max_length: Positive | None = None

    @classmethod
    def from_kwargs(cls, given: Mapping[str, Any] | None) -> Self:
        return read_record(cls, known_only(cls, given or {}, {}))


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
        self.tokenizer, self._limits = tokenizer, limits

    def read(self, prompt: object, options: Tokenization) -> Prompt:
        given = _as_dictionary(prompt)
        text = checked("prompt", given.get("prompt"), str | None)
        salt = checked("cache_salt", given.get("cache_salt"), str | None)
        if "prompt_token_ids" in given:
            token_ids = given["prompt_token_ids"]
        elif text is not None:
            token_ids = self.encode(text, options)
        else:
            raise FerruleError("a prompt needs text or prompt_token_ids")
        return Prompt(text, *self._checked(token_ids, self._kept(options)), salt)

    def _kept(self, options: Tokenization) -> slice | None:
        """The tokens that truncation leaves, if it is on."""
        count = options.truncate_prompt_tokens
        if not count and options.truncation:
            count = options.max_length or -1
        if not count:
            return None
        return slice(-(self._limits.max_model_len - 1 if count == -1 else count), None)

    def encode(self, text: str, options: Tokenization) -> list[int]:
        if self.tokenizer is None:
            raise FerruleError("with skip_tokenizer_init there is no tokenizer: give token ids")
        most = MAX_CHARACTERS_A_TOKEN * max(self._limits.max_model_len, 2**15)
        if len(text) > most and self._kept(options) is None:
            raise self._too_long(f"{len(text)} characters")
        try:
            text.encode()
        except ValueError as error:
            raise FerruleError(f"the prompt cannot be tokenised: {describe(error)}") from None
        return self.tokenizer.encode(
            text[-most:], add_special_tokens=options.add_special_tokens, verbose=False
        )

    def _checked(self, given: Any, kept: slice | None) -> tuple[Ints, list[int]]:
        try:
            given = given if kept is None else given[kept]
            if len(given) >= self._limits.max_model_len:
                raise self._too_long(f"{len(given)} tokens")
            listed = given.tolist() if hasattr(given, "tolist") else list(given)
            # The quickest conversion, and the only one that refuses 1.5.
            token_ids = np.frombuffer(struct.pack(f"{len(listed)}q", *listed), np.int64)
        except (TypeError, struct.error) as error:
            message = f"a prompt is text or a list of token ids ({error})"
            raise FerruleError(message, "prompt") from None
        if not len(token_ids):
            raise FerruleError("the prompt is empty: give it at least one token", "prompt")
        extremes = int(token_ids.min()), int(token_ids.max())
        check_token_ids("prompt", extremes, self._limits.vocab_size)
        return token_ids.astype(np.int32), listed

    def _too_long(self, size: str) -> FerruleError:
        return FerruleError(
            f"the prompt has {size}, which leaves no room for an answer within the maximum context "
            f"length, max_model_len={self._limits.max_model_len}: shorten it, or raise that",
            "prompt",
        )


def _as_dictionary(prompt: object) -> dict[str, Any]:
    if isinstance(prompt, bytes):
        raise FerruleError("a prompt is text or a list of token ids, not bytes: decode it")
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    if "role" in prompt:
        raise FerruleError("this is a message of a conversation: give it to chat()")
    given = {key: value for key, value in prompt.items() if value is not None}
    if unknown := given.keys() - TokensPrompt.__annotations__.keys():
        raise FerruleError(f"a prompt cannot have {unknown.pop()!r}: leave it out")
    return given


def check_token_ids(field: str, token_ids: Sequence[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            what, last = "the prompt" if field == "prompt" else field, vocab_size - 1
            message = f"{what} has token id {token_id}, but the model's ids are 0 to {last}"
            raise FerruleError(message, field)
