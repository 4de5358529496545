"""Results, in the shapes that vLLM gives them."""

from dataclasses import dataclass

from ferrule.logprobs import TokenLogprobs
from ferrule.protocol import FinishReason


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
    metrics: None = None
    lora_request: None = None
