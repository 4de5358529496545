"""Runs one step after another, and waits for the device only when an edit or a mask needs it to."""

import torch
from torch import Tensor

from ferrule.backend import Sampled
from ferrule.phases import phase
from ferrule.protocol import Finish, StepPlan
from ferrule.worker import edits
from ferrule.worker.batch import Batch
from ferrule.worker.graphs import Graphs
from ferrule.worker.guides import Guide, Guides
from ferrule.worker.pending import Pending
from ferrule.worker.prompt_scores import PromptScores
from ferrule.worker.routes import RouteLog
from ferrule.worker.segments import Segments
from ferrule.worker.staging import Frame


class Runner:
    def __init__(
        self,
        segments: Segments,
        batch: Batch,
        graphs: Graphs,
        editors: edits.Editors,
        routes: RouteLog | None,
    ):
        self.segments, self.graphs = segments, graphs
        self._batch, self._editors, self._routes = batch, editors, routes
        self._guides = Guides(segments.sampler.spec.vocab_size, segments.sampler.platform)
        self._prompts = PromptScores(segments.model, segments.sampler)
        self._previous: Pending | None = None

    @torch.inference_mode()
    def submit(self, plan: StepPlan) -> Pending:
        segments, graphs = self.segments, self.graphs
        with phase("prepare"):
            self._batch.update(plan)
            segments.state.update(plan)
            if segments.staging.slots:
                segments.staging.slots.update(plan)
            self._guides.update(plan)
            errors, spans = self._editors.update(plan), self._prompts.spans(plan)
            rows, shape = self._batch.sampling_rows(plan), self._batch.shape(plan)
            editors, guides = self._editors.among(rows), self._guides.among(rows)
            padded = None if spans else graphs.pad(shape)
            frame = segments.staging.frame(padded or shape, segments.state.needs(rows))
            whole = graphs.whole(frame) if padded and not (editors or guides) else None
            body = graphs.body(frame) if padded and not whole else None
            segments.staging.upload(frame, plan, rows)

        scores = []
        if whole:
            with phase("forward and sample"):
                sampled = whole.replay(frame.step)
        else:
            with phase("forward"):
                if body:
                    hidden = body.replay(frame.step)
                else:
                    hidden = segments.hidden(frame)
                    scores = [(span, self._prompts.score(span, hidden)) for span in spans]
                    hidden = segments.last_rows(frame, hidden)
            sampled = self._finish(frame, hidden, editors, guides, errors)

        frame.forget()  # the frame is kept
        outputs = [(i, each.output_ids) for kind in (editors, guides) for i, each in kind.items()]
        routes = self._routes.collect(plan, frame) if self._routes else None
        self._previous = Pending(
            segments.sampler.platform, sampled, scores, outputs, errors, routes
        )
        return self._previous

    def _finish(
        self,
        frame: Frame,
        hidden: Tensor,
        editors: dict[int, edits.Editor],
        guides: dict[int, Guide],
        errors: dict[int, Finish],
    ) -> Sampled:
        """The head and the sampler, outside any graph. The device has work while masks are made."""
        logits = raw = self.segments.model.logits(hidden)
        if (editors or guides) and self._previous:
            with phase("wait"):
                self._previous.wait()  # they read its tokens
        if editors:
            with phase("edit"):
                logits = edits.apply(editors, logits, errors)
        if guides:
            with phase("mask"):
                masks = self._guides.masks(guides, len(logits), errors)
                logits = self.segments.sampler.restrict(logits, masks)
        with phase("sample"):
            return self.segments.sample(frame, logits, raw)
