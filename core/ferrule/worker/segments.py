"""The stretches of a step that need no host, and so can be graphs."""

from dataclasses import dataclass

from torch import Tensor

from ferrule.backend import Sampled, Sampler
from ferrule.models.model import Model
from ferrule.worker.sampling import SamplingState
from ferrule.worker.staging import Frame, Staging


@dataclass(frozen=True)
class Segments:
    model: Model
    sampler: Sampler
    staging: Staging
    state: SamplingState
    handover: Tensor
    """[requests, width] Where every graph of the body leaves its result, so that none keeps one."""

    def whole(self, frame: Frame) -> Sampled:
        return self.sample(frame, self.model.logits(self.last_rows(frame, self.hidden(frame))))

    def body(self, frame: Frame) -> Tensor:
        """The hidden state of each request's last token."""
        rows = self.last_rows(frame, self.hidden(frame))
        return self.handover[: len(rows)].copy_(rows)

    def hidden(self, frame: Frame) -> Tensor:
        return self.model(self.staging.token_ids(frame), frame.steps)

    def last_rows(self, frame: Frame, hidden: Tensor) -> Tensor:
        if frame.step.shape.decode:
            return hidden
        return hidden.index_select(0, frame.device["last_tokens"])

    def sample(self, frame: Frame, logits: Tensor, raw: Tensor | None = None) -> Sampled:
        sampled = self.sampler(logits, frame.step.sampling, raw)
        token_ids = sampled.token_ids.clamp(min=0)  # a failed request may run one step more
        self.staging.keep(frame, token_ids)
        self.state.count(frame.step.sampling, token_ids)
        return sampled
