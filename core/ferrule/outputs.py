"""Results, in the shapes that vLLM gives them."""

from dataclasses import dataclass, replace
from typing import Self

from ferrule.logprobs import TokenLogprobs
from ferrule.lora import LoRARequest
from ferrule.protocol import FinishReason, Ints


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
    routed_experts: Ints | None = None
    """[tokens but the last, layers, top_k] once it has finished, if the engine returns them."""

    def finished(self) -> bool:
        return self.finish_reason is not None

    def followed_by(self, new: Self) -> Self:
        text, token_ids = self.text + new.text, self.token_ids + new.token_ids
        logprobs = None if self.logprobs is None else self.logprobs + (new.logprobs or [])
        return replace(new, text=text, token_ids=token_ids, logprobs=logprobs)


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
    lora_request: LoRARequest | None = None

    def followed_by(self, new: Self) -> Self:
        """All of both, where `new` holds what came after this."""
        samples = {each.index: each for each in self.outputs}
        for each in new.outputs:
            samples[each.index] = (
                samples[each.index].followed_by(each) if each.index in samples else each
            )
        return replace(new, outputs=[samples[index] for index in sorted(samples)])
