"""Results, in the shapes that vLLM gives them."""

from dataclasses import dataclass

from ferrule.protocol import FinishReason


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    """Among the whole vocabulary, from 1."""
    decoded_token: str | None = None


TokenLogprobs = dict[int, Logprob]
"""For one position, by token id. The token that stands there comes first."""


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The stop token or stop string, or what went wrong if `finish_reason` is "error"."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int | None = None
