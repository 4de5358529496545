"""How one request is sampled and when it stops."""

import copy
import enum
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from ferrule.checks import Count, Positive, check_fields, known_only
from ferrule.errors import FerruleError

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_CountOrAll = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
_Text = Annotated[str, Meta(min_length=1, max_length=4096)]
_Texts = Annotated[list[_Text], Meta(max_length=4096)]


# vLLM's parameters that ferrule lacks, each with the values that leave it off.
_ABSENT: dict[str, tuple[object, ...]] = {
    "best_of": (None, 1),
    "flat_logprobs": (False,),
    "guided_decoding": (None,),
    "logits_processors": (None, []),
    "logprob_token_ids": (None,),
    "repetition_detection": (None,),
    "structural_tag": (None,),
    "truncate_prompt_tokens": (None,),
}


class _ExplainsUnknownNames(msgspec.StructMeta):
    def __call__(cls, **given: Any) -> Any:  # noqa: N805
        return super().__call__(**known_only(cls, given, _ABSENT))


class RequestOutputKind(enum.IntEnum):
    """What each result of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class StructuredOutputsParams(
    msgspec.Struct, metaclass=_ExplainsUnknownNames, kw_only=True, forbid_unknown_fields=True
):
    """The form that an answer must take: exactly one of the first five."""

    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None

    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        forms = self.json, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(form is not None for form in forms) != 1:
            raise FerruleError(
                "structured_outputs takes exactly one of json, json_object, regex, choice and "
                "grammar",
                "structured_outputs",
            )


class SamplingParams(
    msgspec.Struct, metaclass=_ExplainsUnknownNames, kw_only=True, omit_defaults=True
):
    """vLLM's sampling parameters, with their meanings. docs/sampling.md describes each."""

    n: Annotated[int, Meta(ge=1, le=16384)] = 1
    seed: int | None = None

    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: _CountOrAll = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0

    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    logit_bias: dict[int, Annotated[float, Meta(le=1e20)]] | None = None
    allowed_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    bad_words: _Texts | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: _CountOrAll | None = None
    extra_args: dict[str, Any] | None = None

    max_tokens: Positive | None = 16
    min_tokens: Count = 0
    stop: _Text | _Texts | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False

    logprobs: _CountOrAll | None = None
    prompt_logprobs: _CountOrAll | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        if isinstance(self.logit_bias, dict):  # JSON has only strings for keys
            self.logit_bias = {_token_id(key): bias for key, bias in self.logit_bias.items()}
        check_fields(self)
        if self.seed == -1:
            self.seed = None
        if self.thinking_token_budget == -1:
            self.thinking_token_budget = None
        if isinstance(self.stop, str):
            self.stop = [self.stop]
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise FerruleError(
                f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}: "
                "raise max_tokens",
                "min_tokens",
            )
        if self.structured_outputs and self.min_tokens:
            message = "a structured answer ends when it is complete: leave out min_tokens"
            raise FerruleError(message, "min_tokens")
        if self.stop and not self.detokenize:
            raise FerruleError("stop strings are matched in text, so they need detokenize=True")
        if self.n > 1 and self.greedy:
            message = f"n={self.n} greedy samples would be equal: raise the temperature"
            raise FerruleError(message, "n")

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5

    @classmethod
    def from_optional(cls, **given: Any) -> Self:
        """None stands for the default, except as `max_tokens`."""
        return cls(**{k: v for k, v in given.items() if v is not None or k == "max_tokens"})

    def clone(self) -> Self:
        return copy.deepcopy(self)


def _token_id(key: Any) -> Any:
    return int(key) if isinstance(key, str) and key.isdecimal() else key
