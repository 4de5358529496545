"""The halves of a layer. Each takes the residual stream, and returns it with its own part added."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from ferrule.backend import Step
from ferrule.models.operation import Operation


@dataclass
class Block:
    def __call__(self, x: Tensor, steps: Sequence[Step]) -> Tensor:
        raise NotImplementedError

    def operations(self) -> Iterator[tuple[str, Operation]]:
        return ((name, each) for name, each in vars(self).items() if isinstance(each, Operation))


@dataclass
class Attention(Block):
    qkv: Operation
    attention: Operation
    out: Operation
    qk_norm: Operation | None = None
    """Across heads. A norm of each head is part of the attention."""
    out_gate: Operation | None = None

    def __call__(self, x: Tensor, steps: Sequence[Step]) -> Tensor:
        step = steps[self.attention.view]
        mixed = self.attention(self.project(x, step), step)
        if self.out_gate:
            mixed = mixed * self.out_gate(x).sigmoid()
        return self.out(mixed, residual=x)

    def project(self, x: Tensor, step: Step) -> Tensor:
        return self.qk_norm(self.qkv(x)) if self.qk_norm else self.qkv(x)


@dataclass
class Latent(Block):
    qkv: Operation
    """The queries, which may be compressed too, and then the latent."""
    q_up: Operation | None
    attention: Operation
    out: Operation
    latent_width: int

    def __call__(self, x: Tensor, steps: Sequence[Step]) -> Tensor:
        q, kv = self.qkv(x).tensor_split([-self.latent_width], dim=1)
        if self.q_up:
            q = self.q_up(q.contiguous())
        return self.out(self.attention(q, kv, steps[self.attention.view]), residual=x)


@dataclass
class Recurrence(Block):
    project: Operation
    recurrent: Operation
    out: Operation

    def __call__(self, x: Tensor, steps: Sequence[Step]) -> Tensor:
        return self.out(self.recurrent(self.project(x), steps[self.recurrent.view]), residual=x)


@dataclass
class Mlp(Block):
    gate_up: Operation
    down: Operation

    def __call__(self, x: Tensor, steps: Sequence[Step]) -> Tensor:
        return self.down(self.gate_up(x), residual=x)


@dataclass
class Mixture(Block):
    router: Operation
    experts: Operation
    shared_gate_up: Operation | None = None
    """With the next, an expert that every token takes."""
    shared_down: Operation | None = None
    shared_weight: Operation | None = None

    def __call__(self, x: Tensor, steps: Sequence[Step]) -> Tensor:
        routing = self.router(x, steps[0])
        x = self.experts(*routing, x)
        if not (self.shared_gate_up and self.shared_down):
            return x
        hidden = self.shared_gate_up(routing.normed)
        if self.shared_weight:
            hidden = hidden * self.shared_weight(routing.normed).sigmoid()
        return self.shared_down(hidden, residual=x)
