"""A matrix product, with all that comes before and after it."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ferrule.backend.kernel import Kernel, Spec
from ferrule.backend.norm import NormSpec


@dataclass(frozen=True, kw_only=True)
class LinearSpec(Spec):
    """The features apply in the order in which they stand here."""

    in_features: int
    out_features: int
    norm: NormSpec | None = None
    bias: bool = False
    swiglu: bool = False
    """The weight has twice the rows, and the output is silu(first half) * second half."""
    residual: bool = False

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        rows = self.out_features * (2 if self.swiglu else 1)
        shapes: dict[str, tuple[int, ...]] = {"weight": (rows, self.in_features)}
        if self.norm:
            shapes["norm_weight"] = (self.in_features,)
        if self.bias:
            shapes["bias"] = (rows,)
        return shapes


class Linear(Kernel[LinearSpec]):
    weight: Tensor
    norm_weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, in_features] to [rows, out_features]. The result may overwrite `residual`."""
        if self.spec.norm:
            x = self.norm(x, self.spec.norm)
        y = self.matmul(x)
        if self.spec.swiglu:
            y = self.swiglu(y)
        return y if residual is None else residual.add_(y)

    def norm(self, x: Tensor, spec: NormSpec) -> Tensor:
        return F.rms_norm(x, [spec.width], self.norm_weight, spec.eps)

    def matmul(self, x: Tensor) -> Tensor:
        """The product, plus any bias."""
        return F.linear(x, self.weight, self.bias)

    def swiglu(self, y: Tensor) -> Tensor:
        gate, up = y.chunk(2, dim=-1)
        return F.silu(gate) * up
