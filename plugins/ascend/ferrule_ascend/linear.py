"""Products with weights in NZ, the tiled layout that the matrix unit reads."""

from typing import TypeVar

import torch_npu
from torch import Tensor

from ferrule.backend import (
    Layer,
    LayerSpec,
    Linear,
    LinearSpec,
    Lora,
    LoraSpec,
    MatrixSpec,
    NormSpec,
    Weights,
)
from ferrule_ascend.norm import refuse_norm, rms_norm

L = TypeVar("L", bound=LayerSpec)

TILE = 16


def to_nz(weight: Tensor) -> Tensor:
    return torch_npu.npu_format_cast(weight, torch_npu.Format.FRACTAL_NZ)


def refuse_quantised(spec: MatrixSpec) -> str | None:
    """What all the quantised products need."""
    if spec.format is None or spec.dtype.itemsize != 2:
        return "needs quantised weights, and bfloat16 or float16"
    if max(side for shape in spec.matrices.values() for side in shape) >= 65536:
        return "needs weights with sides under 65536"
    return None


class AscendLayer(Layer[L]):
    """It stands before the interface in a kernel's bases."""

    handles = frozenset({"norm", "bias", "swiglu", "geglu", "post_norm", "scale", "residual"})

    @classmethod
    def refuses(cls, spec: L) -> str | None:
        return refuse_norm(spec.norm) or refuse_norm(spec.post_norm)

    def norm(self, x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
        return rms_norm(x, weight, spec)

    def swiglu(self, y: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(y)


class AscendLora(AscendLayer[LoraSpec], Lora):
    pass


class AscendLinear(AscendLayer[LinearSpec], Linear):
    def pack(self, weights: Weights) -> Weights:
        """Only whole tiles of 16-bit numbers go to NZ. torch_npu's product takes either layout."""
        weight = weights["weight"]
        if weight.itemsize != 2 or any(size % TILE for size in weight.shape):
            return weights
        return weights | {"weight": to_nz(weight)}


class Linear310P(AscendLinear):
    swiglu = Linear.swiglu  # npu_swiglu is not documented for this chip
