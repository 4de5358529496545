"""Keeps a graph for each kind of step: captured on first use, or all at once for a server."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ferrule.backend import Graph, GraphBackend, Sampled, Shape
from ferrule.errors import describe
from ferrule.worker.sampling import Needs
from ferrule.worker.segments import Segments
from ferrule.worker.shapes import Shapes
from ferrule.worker.staging import Frame

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# A graph keeps its outputs for good, so a longer list of log-probabilities is made outside it.
_MAX_LOGPROBS = 32
# A decode step of more requests lasts long enough to hide the launching of its head and sampler.
_MAX_SHORT_BATCH = 64


class Graphs:
    """Capturing overwrites the uploaded step, so a graph is asked for before the upload."""

    def __init__(self, backend: GraphBackend | None, shapes: Shapes, segments: Segments) -> None:
        self._backend, self._shapes, self._segments = backend, shapes, segments
        self._graphs: dict[tuple[Shape, Needs | None], Graph[Any]] = {}
        self._closed = False

    def __len__(self) -> int:
        return len(self._graphs)

    def pad(self, shape: Shape) -> Shape | None:
        """The shape of the graph for such a step, or None if it runs eagerly."""
        padded = self._shapes.pad(shape)
        return padded if padded and self._takes(padded) else None

    def whole(self, frame: Frame) -> Graph[Sampled] | None:
        """From token ids to sampled ids."""
        if (frame.needs.num_logprobs or 0) > _MAX_LOGPROBS:
            return None
        graph = self._get(self._segments.whole, frame, frame.needs)
        # A sampler that is ready to draw serves greedy requests too.
        return graph or self._graphs.get((frame.step.shape, frame.needs._replace(draws=True)))

    def body(self, frame: Frame) -> Graph[Tensor] | None:
        return self._get(self._segments.body, frame, None)

    @torch.inference_mode()
    def capture_all(self) -> None:
        """The body of every shape, and the whole of the short steps. No more are captured after.

        Those that matter most come first, in case the platform runs out.
        """
        shapes, frame = (
            list(filter(self._takes, self._shapes.every())),
            self._segments.staging.frame,
        )
        by_worth = sorted(shapes, key=lambda shape: (not shape.decode, shape.context, shape.tokens))
        for shape in shapes[:1] + by_worth:  # the others reuse the memory of the largest
            if self._takes(shape):
                self.body(frame(shape, Needs()))
        for shape in by_worth:
            if shape.decode and shape.requests <= _MAX_SHORT_BATCH and self._takes(shape):
                self.whole(frame(shape, Needs()))
                self.whole(frame(shape, Needs(filters=True)))
        self._closed = True

    def _takes(self, shape: Shape) -> bool:
        return self._backend is not None and self._backend.takes(shape)

    def _get(
        self, segment: Callable[[Frame], Result], frame: Frame, needs: Needs | None
    ) -> Graph[Result] | None:
        key = frame.step.shape, needs
        if key in self._graphs or self._closed or self._backend is None:
            return self._graphs.get(key)
        if len(self._graphs) >= self._backend.max_graphs:
            self._close("the platform allows no more")
            return None
        self._segments.staging.upload(frame)
        try:
            self._graphs[key] = self._backend.capture(lambda _: segment(frame), frame.step)
        except RuntimeError as error:
            self._close(f"capturing {frame.step.shape} failed with {describe(error)}")
        frame.forget()
        return self._graphs.get(key)

    def _close(self, reason: str) -> None:
        self._closed = True
        logger.warning("Keeping %d graphs; other steps run eagerly, as %s.", len(self), reason)
