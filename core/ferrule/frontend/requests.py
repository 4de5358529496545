"""From a prompt and its parameters to requests that the engine can trust."""

import copy
import hashlib
import itertools
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ferrule.checks import checked
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.frontend.guidance import Guidance
from ferrule.frontend.prompts import Prompt, check_token_ids
from ferrule.processors import AdapterLogitsProcessor
from ferrule.protocol import Adapter, Grammar, Limits, Request
from ferrule.sampling_params import SamplingParams
from ferrule.tokens.tokenizer import Tokenizer

_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def default_params(config: EngineConfig, generation: Mapping[str, Any]) -> SamplingParams:
    """The checkpoint's, then the user's overrides. `max_tokens` is None if neither sets it."""
    overrides = config.override_generation_config or {}
    if unknown := overrides.keys() - _DEFAULTS.keys():
        raise FerruleError(
            f"override_generation_config cannot set {unknown.pop()!r}, only {', '.join(_DEFAULTS)}"
        )
    given = {**(generation if config.generation_config == "auto" else {}), **overrides}
    chosen: dict[str, Any] = {name: given.get(key) for key, name in _DEFAULTS.items()}
    try:
        return SamplingParams.from_optional(**chosen)
    except FerruleError as error:
        raise FerruleError(
            f"in the generation config, {error}. Mend it, or pass generation_config='vllm'"
        ) from None


def eos_token_ids(tokenizer: Tokenizer | None, *settings: Mapping[str, Any]) -> set[int]:
    """Any token that the tokenizer or one of the checkpoint's configs calls the end."""
    found = {tokenizer.eos_token_id} - {None} if tokenizer is not None else set()
    for source in settings:
        ids = checked(
            "the checkpoint's eos_token_id", source.get("eos_token_id"), int | list[int] | None
        )
        found.update([ids] if isinstance(ids, int) else ids or ())
    return found


class RequestMaker:
    def __init__(
        self,
        config: EngineConfig,
        limits: Limits,
        tokenizer: Tokenizer | None,
        eos_token_ids: frozenset[int],
        processors: Sequence[type[AdapterLogitsProcessor]],
        guidance: Guidance,
    ) -> None:
        self._config, self._limits, self._eos = config, limits, eos_token_ids
        self._tokenizer, self._processors, self._guidance = tokenizer, processors, guidance
        self._ids = itertools.count()
        self._random = random.Random(config.seed)
        self._last_words: tuple[list[str], tuple[tuple[int, ...], ...]] = [], ()

    def make(
        self,
        prompt: Prompt,
        given: SamplingParams,
        priority: int,
        is_chat: bool,
        adapter: Adapter | None,
    ) -> list[Request]:
        """One request for each of the `n` samples. Several threads may call at once."""
        if checked("priority", priority, int) and self._config.scheduling_policy != "priority":
            message = "a priority takes effect only with scheduling_policy='priority'"
            raise FerruleError(message, "priority")
        params, limit = self._checked(given), self._limits.max_model_len
        max_length = min(len(prompt.token_ids) + (params.max_tokens or limit), limit)
        bad_words = self._bad_words(params)
        grammar, thinking = self._guidance.of(prompt, params, is_chat)
        if grammar:  # it stands for these from here on, and nothing can follow its end
            params.structured_outputs, params.ignore_eos = None, False
        requests = [
            Request(
                next(self._ids),
                prompt.token_ids,
                # The samples share their prompt, and the first one scores it.
                msgspec.structs.replace(params, prompt_logprobs=None) if index else params,
                self._seed(params, index),
                max_length,
                self._eos,
                bad_words,
                int(priority),
                prompt.cache_salt,
                Grammar(grammar) if grammar else None,
                thinking,
                adapter,
            )
            for index in range(params.n)
        ]
        _check_some_token_is_left(requests[0], self._limits.vocab_size)
        return requests

    def _checked(self, given: SamplingParams) -> SamplingParams:
        """A copy, checked again, since the user may have changed it and may go on to."""
        if not isinstance(given, SamplingParams):
            raise FerruleError(f"expected ferrule.SamplingParams, not {type(given).__name__}")
        params, vocab_size = copy.copy(given), self._limits.vocab_size
        params.__post_init__()
        for name in "logit_bias", "allowed_token_ids", "stop_token_ids":
            check_token_ids(name, getattr(params, name) or (), vocab_size)
        for name in "logprobs", "prompt_logprobs":
            if (count := getattr(params, name)) is not None:
                count = vocab_size if count == -1 else min(count, vocab_size)
                if count > self._config.max_logprobs >= 0:
                    raise FerruleError(
                        f"{name}={getattr(params, name)} is more than max_logprobs="
                        f"{self._config.max_logprobs}: ask for fewer, or raise max_logprobs",
                        name,
                    )
                setattr(params, name, count)
        if self._tokenizer is None and (params.stop or params.bad_words):
            raise FerruleError("stop and bad_words need a tokenizer: leave out skip_tokenizer_init")
        for processor in self._processors:
            processor.validate_params(params)
        return params

    def _bad_words(self, params: SamplingParams) -> tuple[tuple[int, ...], ...]:
        if not params.bad_words or self._tokenizer is None:
            return ()
        words, spelled = self._last_words
        if params.bad_words != words:  # a batch usually shares one list
            spelled = self._spell(self._tokenizer, params.bad_words)
            self._last_words = params.bad_words, spelled
        return spelled

    def _spell(self, tokenizer: Tokenizer, bad_words: list[str]) -> tuple[tuple[int, ...], ...]:
        """Each as it is spelled at the start of a text, and after a space."""
        if not all(word.strip() for word in bad_words):
            message = "bad_words has a word that is only white space: remove it"
            raise FerruleError(message, "bad_words")
        spellings = [space + word.lstrip() for word in bad_words for space in ("", " ")]
        words = tokenizer(spellings, add_special_tokens=False)["input_ids"]
        vocab_size = self._limits.vocab_size
        return tuple({tuple(word) for word in words if word and max(word) < vocab_size})

    def _seed(self, params: SamplingParams, index: int) -> int:
        if params.seed is None:
            return self._random.getrandbits(64)
        return int.from_bytes(hashlib.sha256(f"{params.seed + index:x}".encode()).digest()[:8])


def _check_some_token_is_left(request: Request, vocab_size: int) -> None:
    params = request.params
    banned = {word[0] for word in request.bad_words if len(word) == 1}
    banned |= {token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf}
    banned |= request.ending_token_ids if params.min_tokens else set()
    if all(token in banned for token in params.allowed_token_ids or range(vocab_size)):
        raise FerruleError(
            "allowed_token_ids, bad_words, logit_bias and min_tokens together forbid every token"
        )
