"""Runs one step after another, and waits for the device only when a Python edit needs it to."""

import torch
from torch import Tensor

from ferrule.backend import Sampled
from ferrule.protocol import StepPlan
from ferrule.worker import edits
from ferrule.worker.batch import Batch
from ferrule.worker.graphs import Graphs
from ferrule.worker.pending import Pending
from ferrule.worker.prompt_scores import PromptScores
from ferrule.worker.segments import Segments
from ferrule.worker.staging import Frame

# A graph keeps its outputs for good, so a longer list of log-probabilities is made outside it.
_MAX_LOGPROBS_IN_GRAPH = 32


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

        if not padded:
            staging.upload(frame, plan, rows)
            hidden = segments.hidden(frame)
            scores = [(span, self._prompts.score(span, hidden)) for span in spans]
            sampled = self._finish(frame, segments.last_rows(frame, hidden), editors, errors)
        elif editors or (needs.num_logprobs or 0) > _MAX_LOGPROBS_IN_GRAPH:
            body = self.graphs.get(segments.body, frame)
            staging.upload(frame, plan, rows)
            sampled = self._finish(frame, body(frame.step), editors, errors)
        else:
            whole = self.graphs.get(segments.whole, frame)
            staging.upload(frame, plan, rows)
            sampled = whole(frame.step)

        frame.step.memo.clear()  # the frame is kept
        self._previous = Pending(segments.sampler.platform, sampled, scores, editors, errors)
        return self._previous

    def _finish(
        self, frame: Frame, hidden: Tensor, editors: dict[int, edits.Editor], errors: dict[int, str]
    ) -> Sampled:
        """The head and the sampler, outside any graph."""
        logits = raw = self.segments.model.logits(hidden)
        if editors:
            if self._previous:
                self._previous.wait()  # the edits read its tokens
            logits = edits.apply(editors, raw, errors)
        return self.segments.sample(frame, logits, raw)
