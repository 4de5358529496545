"""ACL graphs of whole steps."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch_npu import npu

from ferrule.backend import Graph, GraphBackend, Shape, Step
from ferrule_ascend.fused import Arguments, updates_after, within_limits

Result = TypeVar("Result")


class AclGraph(Graph[Result]):
    def __init__(self, graph: Any, result: Result) -> None:
        self._graph, self._result = graph, result

    def replay(self, step: Step) -> Result:
        self._graph.replay()
        return self._result


class UpdatedGraph(AclGraph[Result]):
    """A replay halts before each attention, until another stream has given that its lengths."""

    def __init__(
        self, graph: Any, result: Result, updates: Callable[[Step], Arguments], finished: Any
    ) -> None:
        super().__init__(graph, result)
        self._updates, self._finished = updates, finished

    def replay(self, step: Step) -> Result:
        lengths = self._updates(step)
        self._finished.synchronize()  # or the update would reach the previous replay
        self._graph.replay()
        self._graph.update([lengths])  # the first layers run while the later ones are updated
        self._finished.record()
        return self._result


class AclGraphs(GraphBackend):
    max_graphs = 256  # each takes some of the device's 2048 streams, and an event for each layer
    max_tokens = 512

    def __init__(self) -> None:
        self._pool = npu.graph_pool_handle()

    def _record(self, graph: Any, run: Callable[[Step], Result], step: Step) -> Result:
        """Not `npu.graph`, which stays on the capturing stream if the device runs out of graphs."""
        run(step)  # whatever is made on first use must not be made in a graph
        npu.synchronize()
        updates = graph.graph_dispatch_mode if graph.auto_dispatch_capture else None
        with npu.stream(_capture_stream(npu.current_device())), updates or contextlib.nullcontext():
            # It makes state that the user's own graphs share, and must be able to write to.
            with torch.inference_mode(False):
                graph.capture_begin(self._pool)
            try:
                return run(step)
            finally:
                graph.capture_end()


class DecodeGraphs(AclGraphs):
    """For 310P, which cannot update a graph. Only its decoding reads nothing from the host."""

    def takes(self, shape: Shape) -> bool:
        return shape.decode

    def capture(self, run: Callable[[Step], Result], step: Step) -> Graph[Result]:
        graph = npu.NPUGraph()
        return AclGraph(graph, self._record(graph, run, step))


class UpdatedGraphs(AclGraphs):
    """For A2 and A3. Steps with prompts come in many shapes, and must leave graphs for decoding."""

    max_mixed_shapes = 48

    def __init__(self) -> None:
        super().__init__()
        self._mixed: set[Shape] = set()
        self._finished = npu.Event()  # the latest replay of any graph, since they share memory

    def takes(self, shape: Shape) -> bool:
        has_room = shape in self._mixed or len(self._mixed) < self.max_mixed_shapes
        return within_limits(shape) and (shape.decode or has_room)

    def capture(self, run: Callable[[Step], Result], step: Step) -> Graph[Result]:
        if not step.shape.decode:
            self._mixed.add(step.shape)
        graph = npu.NPUGraph()
        graph.auto_dispatch_capture = True  # torch_npu notes each attention call, to issue it again
        result = self._record(graph, run, step)
        return UpdatedGraph(graph, result, updates_after(step), self._finished)


@functools.cache
def _capture_stream(device: int) -> Any:
    """One for the process: streams are recycled, and this must never be that of the updates."""
    return npu.Stream(device)
