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
    geglu: bool = False
    """The same with GELU, in its tanh form."""
    post_norm: NormSpec | None = None
    scale: float = 1.0
    residual: bool = False

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        rows = self.out_features * (2 if self.swiglu or self.geglu else 1)
        shapes: dict[str, tuple[int, ...]] = {"weight": (rows, self.in_features)}
        if self.norm:
            shapes["norm_weight"] = (self.in_features,)
        if self.bias:
            shapes["bias"] = (rows,)
        if self.post_norm:
            shapes["post_norm_weight"] = (self.out_features,)
        return shapes


class Linear(Kernel[LinearSpec]):
    weight: Tensor
    norm_weight: Tensor
    bias: Tensor | None = None
    post_norm_weight: Tensor

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, in_features] to [rows, out_features]. The result may overwrite `residual`."""
        spec = self.spec
        if spec.norm:
            x = self.norm(x, self.norm_weight, spec.norm)
        y = self.matmul(x)
        if spec.swiglu:
            y = self.swiglu(y)
        if spec.geglu:
            gate, up = y.chunk(2, dim=-1)
            y = F.gelu(gate, approximate="tanh") * up
        if spec.post_norm:
            y = self.norm(y, self.post_norm_weight, spec.post_norm)
        if spec.scale != 1:
            y = y * spec.scale
        return y if residual is None else residual.add_(y)

    def norm(self, x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
        return F.rms_norm(x, [spec.width], weight, spec.eps)

    def matmul(self, x: Tensor) -> Tensor:
        """The product, plus any bias."""
        return F.linear(x, self.weight, self.bias)

    def swiglu(self, y: Tensor) -> Tensor:
        gate, up = y.chunk(2, dim=-1)
        return F.silu(gate) * up
