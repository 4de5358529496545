"""One call of a model: its spec, where its weights come from, and in time its kernel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ferrule.backend import Kernel, Spec
from ferrule.models.rope import Rope


class Source(NamedTuple):
    """Where a weight comes from: tensors of the checkpoint, one below the other."""

    names: tuple[str, ...]
    convert: Callable[[Tensor], Tensor] | None = None
    shape: tuple[int, ...] | None = None
    """Of the stack before it is converted, if that is not the weight's."""
    otherwise: "Source | None" = None
    """For a checkpoint that has no tensor of the first name."""
    tied: bool = False
    """The names are instead those under which one tensor may be saved."""
    transposed: bool = False
    """A matrix is saved as [inputs, outputs], though `shape` has them the usual way round."""
    rows: Sequence[int] | None = None
    """Those of a matrix to take, in this order. Unlike `convert`, it leaves one quantised."""
    heights: Sequence[int] | None = None
    """The rows of each tensor, if they differ. An adapter may have only some of them."""


@dataclass(eq=False)
class Operation:
    """Calling it calls its kernel."""

    interface: type[Kernel[Any]]
    spec: Spec
    sources: Mapping[str, Source] = field(default_factory=dict)
    """For each of the spec's weights. Any others are passed over."""
    rope: Rope | None = None
    shares: "Operation | None" = None
    """An earlier attention that is given the same keys and values, and so can lend its cache."""

    name: str = field(init=False, default="")
    layer: int | None = field(init=False, default=None)
    kernel: Any = field(init=False)
    run: Callable[..., Any] = field(init=False)
    """The kernel, or something around it."""
    view: int = field(init=False, default=0)
    """Which of the steps that a model is given has its block table and plan."""

    def use(self, kernel: Any) -> None:
        self.kernel = self.run = kernel

    def parts(self) -> "Iterator[Operation]":
        yield self

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.run(*arguments, **named)
