"""Runs one step after another, and waits for the device only when a Python edit needs it to."""

import torch
from torch import Tensor

from ferrule.backend import Sampled, Sampler
from ferrule.models.decoder import Decoder
from ferrule.protocol import StepPlan
from ferrule.worker import edits
from ferrule.worker.batch import Batch
from ferrule.worker.graphs import Graphs
from ferrule.worker.pending import Pending
from ferrule.worker.prompt_scores import PromptScores
from ferrule.worker.sampling import Needs, SamplingState
from ferrule.worker.staging import Frame, Staging

# A graph keeps its outputs for good, so a longer list of log-probabilities is made outside it.
_MAX_LOGPROBS_IN_GRAPH = 32


class Segments:
    """The stretches of a step that need no host, and so can be graphs."""

    def __init__(self, model: Decoder, sampler: Sampler, staging: Staging, state: SamplingState):
        self.model, self.sampler, self.staging, self.state = model, sampler, staging, state

    def whole(self, frame: Frame) -> Sampled:
        return self.sample(frame, self.model.logits(self.last_hidden(frame)))

    def hidden(self, frame: Frame) -> Tensor:
        return self.model(self.staging.token_ids(frame), frame.step)

    def last_hidden(self, frame: Frame, hidden: Tensor | None = None) -> Tensor:
        """Of each request's last token."""
        hidden = self.hidden(frame) if hidden is None else hidden
        if frame.step.shape.decode:
            return hidden
        return hidden.index_select(0, frame.device["last_tokens"])

    def sample(self, frame: Frame, logits: Tensor, raw: Tensor | None = None) -> Sampled:
        sampled = self.sampler(logits, frame.step.sampling, raw)
        self.staging.keep(frame, sampled.token_ids)
        self.state.count(frame.step.sampling, sampled.token_ids)
        return sampled


class Runner:
    def __init__(self, segments: Segments, batch: Batch, graphs: Graphs, editors: edits.Editors):
        self.segments, self.graphs = segments, graphs
        self._batch, self._editors = batch, editors
        self._prompts = PromptScores(segments.model, segments.sampler)
        self._previous: Pending | None = None

    @torch.inference_mode()
    def submit(self, plan: StepPlan) -> Pending:
        segments, staging = self.segments, self.segments.staging
        self._batch.update(plan)
        segments.state.update(plan)
        errors = self._editors.update(plan)
        rows, shape = self._batch.sampling_rows(plan), self._batch.shape(plan)
        needs = segments.state.needs(rows)
        editors, spans = self._editors.among(rows), self._prompts.spans(plan)
        padded = None if spans else self.graphs.pad(shape)
        frame, scores = staging.frame(padded or shape, needs), []

        if padded and not editors and (needs.num_logprobs or 0) <= _MAX_LOGPROBS_IN_GRAPH:
            whole = self.graphs.get(segments.whole, frame)
            staging.upload(frame, plan, rows)
            sampled = whole(frame.step)
        else:
            if padded:
                body = self.graphs.get(segments.last_hidden, staging.frame(padded, Needs()))
                staging.upload(frame, plan, rows)
                last = body(frame.step)
            else:
                staging.upload(frame, plan, rows)
                hidden = segments.hidden(frame)
                scores = [(span, self._prompts.score(span, hidden)) for span in spans]
                last = segments.last_hidden(frame, hidden)
            logits = raw = segments.model.logits(last)
            if editors:
                if self._previous:
                    self._previous.wait()  # the edits read its tokens
                logits = edits.apply(editors, raw, errors)
            sampled = segments.sample(frame, logits, raw)

        self._previous = Pending(segments.sampler.platform, sampled, scores, editors, errors)
        return self._previous
