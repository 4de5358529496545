"""A matrix product, with all that comes before and after it."""

from dataclasses import dataclass
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor

from ferrule.backend.formats import MatrixSpec
from ferrule.backend.kernel import Kernel, Spec
from ferrule.backend.norm import NormSpec


@dataclass(frozen=True, kw_only=True)
class LayerSpec(Spec):
    """What surrounds a product. The norm comes before it, and the rest after it in this order."""

    in_features: int
    out_features: int
    norm: NormSpec | None = None
    swiglu: bool = False
    """The product is twice as wide, and the output is silu(first half) * second half."""
    geglu: bool = False
    """The same with GELU, in its tanh form."""
    post_norm: NormSpec | None = None
    scale: float = 1.0
    residual: bool = False

    @property
    def product_width(self) -> int:
        return self.out_features * (2 if self.swiglu or self.geglu else 1)

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        norms = {"norm_weight": self.norm, "post_norm_weight": self.post_norm}
        return super().weight_shapes | {name: (x.width,) for name, x in norms.items() if x}


L = TypeVar("L", bound=LayerSpec)


class Layer(Kernel[L]):
    """The steps that `Linear` and `Lora` have in common."""

    norm_weight: Tensor
    post_norm_weight: Tensor

    def norm(self, x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
        return F.rms_norm(x, [spec.width], weight, spec.eps)

    def swiglu(self, y: Tensor) -> Tensor:
        gate, up = y.chunk(2, dim=-1)
        return F.silu(gate) * up

    def _before(self, x: Tensor) -> Tensor:
        return self.norm(x, self.norm_weight, self.spec.norm) if self.spec.norm else x

    def _after(self, y: Tensor, residual: Tensor | None) -> Tensor:
        spec = self.spec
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


@dataclass(frozen=True, kw_only=True)
class LinearSpec(LayerSpec, MatrixSpec):
    bias: bool = False

    @property
    def matrices(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.product_width, self.in_features)}

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().weight_shapes | ({"bias": (self.product_width,)} if self.bias else {})


class Linear(Layer[LinearSpec]):
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, in_features] to [rows, out_features]. The result may overwrite `residual`."""
        return self._after(self.matmul(self._before(x)), residual)

    def matmul(self, x: Tensor) -> Tensor:
        """The product, plus any bias."""
        return F.linear(x, self.spec.widen(self.weights, "weight"), self.bias)
