"""Keeps a graph for each kind of step, captured when it is first needed."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from ferrule.backend import Graph, GraphBackend, Shape, Step
from ferrule.errors import describe
from ferrule.worker.shapes import Shapes
from ferrule.worker.staging import Frame, Staging

logger = logging.getLogger(__name__)

Result = TypeVar("Result")


class Graphs:
    def __init__(self, backend: GraphBackend | None, shapes: Shapes, staging: Staging) -> None:
        self._backend, self._shapes, self._staging = backend, shapes, staging
        self._graphs: dict[tuple[object, ...], Graph[Any]] = {}
        self._full = False

    def __len__(self) -> int:
        return len(self._graphs)

    def pad(self, shape: Shape) -> Shape | None:
        """The shape of the graph for such a step, or None if it runs eagerly."""
        padded = self._shapes.pad(shape)
        return padded if self._backend and padded and self._backend.takes(padded) else None

    def get(self, segment: Callable[[Frame], Result], frame: Frame) -> Callable[[Step], Result]:
        """How to run a segment on a padded frame. Capturing overwrites the uploaded step."""
        key = (segment.__name__, frame.step.shape, frame.needs)
        if key in self._graphs:
            return self._graphs[key].replay

        def run(_: Step) -> Result:
            return segment(frame)

        if self._backend is None or self._full:
            return run
        if len(self._graphs) >= self._backend.max_graphs:
            self._stop_capturing("the platform allows no more")
            return run
        self._staging.upload(frame)
        try:
            self._graphs[key] = graph = self._backend.capture(run, frame.step)
        except RuntimeError as error:
            self._stop_capturing(f"capturing {frame.step.shape} failed with {describe(error)}")
            return run
        return graph.replay

    def _stop_capturing(self, reason: str) -> None:
        self._full = True
        logger.warning("Keeping %d graphs; other steps run eagerly, as %s.", len(self), reason)
