"""A mixture of experts: the choice of a few for each token, and their weighted sum."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend.formats import MatrixSpec
from ferrule.backend.kernel import Kernel, Spec
from ferrule.backend.norm import NormSpec
from ferrule.backend.step import Step


class Groups(NamedTuple):
    """The experts form a `number` of equal groups, and a token chooses within `kept` of them."""

    number: int
    kept: int
    best: int
    """A group ranks by the sum of so many of its highest scores."""


@dataclass(frozen=True, kw_only=True)
class RouterSpec(Spec):
    """The features apply in the order in which they stand here."""

    width: int
    experts: int
    top_k: int
    norm: NormSpec
    bias: bool = False
    sigmoid: bool = False
    """A score is the sigmoid of its logit. Otherwise the scores are the softmax of all."""
    correction: bool = False
    """A number for each expert that is added to its score for the choice, but not its weight."""
    groups: Groups | None = None
    renormalise: bool = False
    scale: float = 1.0

    float32_weights = frozenset({"correction"})

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        extras = dict.fromkeys(sorted(self.features & {"bias", "correction"}), (self.experts,))
        return {"weight": (self.experts, self.width), "norm_weight": (self.width,), **extras}


class Routing(NamedTuple):
    normed: Tensor
    """[tokens, width]"""
    ids: Tensor
    """int32 [tokens, top_k] Distinct experts in any order, even for a row that holds NaN."""
    weights: Tensor
    """float32 [tokens, top_k]"""


class Router(Kernel[RouterSpec]):
    weight: Tensor
    norm_weight: Tensor
    bias: Tensor
    correction: Tensor

    def __call__(self, x: Tensor, step: Step) -> Routing:
        """Padding may go to any experts. Those of the first token cost nothing more to read."""
        normed = self.norm(x, self.norm_weight, self.spec.norm)
        logits = F.linear(normed.float(), self.weight.float())
        return Routing(normed, *self.choose(logits + self.bias if self.spec.bias else logits))

    def norm(self, x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
        return F.rms_norm(x, [spec.width], weight, spec.eps)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """From float32 [tokens, experts] to the ids and the weights."""
        spec = self.spec
        scores = logits.sigmoid() if spec.sigmoid else logits.softmax(dim=1)
        ranks = scores + self.correction if spec.correction else scores
        if groups := spec.groups:
            ranks = ranks.unflatten(1, (groups.number, -1))
            worth = ranks.topk(groups.best).values.sum(dim=2)
            dropped = torch.ones_like(worth, dtype=torch.bool)
            dropped.scatter_(1, worth.topk(groups.kept).indices, False)
            ranks = ranks.masked_fill(dropped[..., None], -torch.inf).flatten(1)
        ids = ranks.topk(spec.top_k).indices
        weights = scores.gather(1, ids)
        if spec.renormalise:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        return ids.int(), weights * spec.scale


class Clamp(NamedTuple):
    """For a gate g up to `limit` and a value v within it: g * sigmoid(slope * g) * (v + 1)."""

    limit: float
    slope: float


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(MatrixSpec):
    """An expert is two products, with silu(first half) * second half between them."""

    width: int
    inner: int
    experts: int
    top_k: int
    weights_input: bool = False
    """A token's weight for an expert multiplies what goes in, and not what comes out."""
    bias: bool = False
    clamp: Clamp | None = None
    scale: float = 1.0
    """Of the sum, before the residual is added."""

    @property
    def matrices(self) -> dict[str, tuple[int, ...]]:
        return {
            "gate_up": (self.experts, 2 * self.inner, self.width),
            "down": (self.experts, self.width, self.inner),
        }

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        biases = {f"{name}_bias": shape[:2] for name, shape in self.matrices.items() if self.bias}
        return super().weight_shapes | biases


class Experts(Kernel[ExpertsSpec]):
    capturable = False

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor
    down_bias: Tensor

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        """Takes a `Routing`, and adds to [tokens, width]. The result may overwrite `residual`."""
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            tokens, choices = (ids == expert).nonzero(as_tuple=True)
            inputs, shares = x[tokens], weights[tokens, choices, None]
            if self.spec.weights_input:
                inputs, shares = (inputs * shares).to(x.dtype), torch.ones_like(shares)
            total.index_add_(0, tokens, self._expert(expert, inputs) * shares)
        return residual.add_(total, alpha=self.spec.scale)

    def gate(self, y: Tensor) -> Tensor:
        """[rows, 2 * inner] to [rows, inner]."""
        gate, value = y.chunk(2, dim=-1)
        if (clamp := self.spec.clamp) is None:
            return F.silu(gate) * value
        gate, value = gate.clamp(max=clamp.limit), value.clamp(-clamp.limit, clamp.limit)
        return gate * (clamp.slope * gate).sigmoid() * (value + 1)

    def _expert(self, index: int, x: Tensor) -> Tensor:
        return self._matmul("down", index, self.gate(self._matmul("gate_up", index, x)))

    def _matmul(self, name: str, index: int, x: Tensor) -> Tensor:
        bias = self.weights[f"{name}_bias"][index] if self.spec.bias else None
        return F.linear(x, self.spec.widen(self.weights, name, index), bias)
