"""Recording a step's kernels once, to replay them without Python."""

from collections.abc import Callable
from typing import Generic, TypeVar

from ferrule.backend.step import Shape, Step

Result = TypeVar("Result")


class Graph(Generic[Result]):
    """The reference records nothing, and runs the function again."""

    def __init__(self, run: Callable[[Step], Result]) -> None:
        self._run = run

    def replay(self, step: Step) -> Result:
        """Runs the step whose values are now in the captured tensors.

        The result needs to last only until the next replay of any graph.
        """
        return self._run(step)


class GraphBackend:
    """The core pads each step to one of a bounded set of shapes, and keeps a graph for each."""

    max_graphs = 1024
    """Once there are this many, or once a capture fails, new shapes run without a graph."""

    max_tokens = 2048
    """Larger steps keep the device busy for longer than Python takes to launch them."""

    def takes(self, shape: Shape) -> bool:
        """Whether steps of this padded shape are worth a graph."""
        return True

    def capture(self, run: Callable[[Step], Result], step: Step) -> Graph[Result]:
        """Records `run(step)`. The step is all padding, so it may be run any number of times."""
        return Graph(run)
