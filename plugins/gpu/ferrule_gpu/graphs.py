"""Graphs captured from a stream."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from ferrule.backend import Graph, GraphBackend, Step

Result = TypeVar("Result")


class StreamGraph(Graph[Result]):
    def __init__(self, graph: torch.cuda.CUDAGraph, result: Result) -> None:
        self._graph, self._result = graph, result

    def replay(self, step: Step) -> Result:
        self._graph.replay()
        return self._result


class StreamGraphs(GraphBackend):
    """Capturing runs nothing and waits for nothing, so it overlaps with the step in flight."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _capture_stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, run: Callable[[Step], Result], step: Step) -> Graph[Result]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # It makes state that the user's own graphs share, and must be able to write to.
            with torch.inference_mode(False):
                # "relaxed" lets a kernel be loaded on its first launch.
                graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                result = run(step)
            finally:
                graph.capture_end()
        return StreamGraph(graph, result)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since the BLAS library keeps a workspace for each stream for good."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.ones(16, 16, dtype=torch.bfloat16, device=device)
        torch.nn.functional.linear(square @ square, square, square[0])  # claims it outside a graph
    stream.synchronize()
    return stream
