"""Products with weights in NZ, the tiled layout that the matrix unit reads."""

import torch_npu
from torch import Tensor

from ferrule.backend import Linear, LinearSpec, NormSpec, Weights
from ferrule_ascend.norm import refuse_norm, rms_norm

TILE = 16


def to_nz(weight: Tensor) -> Tensor:
    return torch_npu.npu_format_cast(weight, torch_npu.Format.FRACTAL_NZ)


class AscendLinear(Linear):
    handles = frozenset({"norm", "bias", "swiglu", "geglu", "post_norm", "scale", "residual"})

    @classmethod
    def refuses(cls, spec: LinearSpec) -> str | None:
        return refuse_norm(spec.norm) or refuse_norm(spec.post_norm)

    def pack(self, weights: Weights) -> Weights:
        """Only whole tiles of 16-bit numbers go to NZ. torch_npu's product takes either layout."""
        weight = weights["weight"]
        if weight.itemsize != 2 or any(size % TILE for size in weight.shape):
            return weights
        return weights | {"weight": to_nz(weight)}

    def norm(self, x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
        return rms_norm(x, weight, spec)

    def swiglu(self, y: Tensor) -> Tensor:
        return torch_npu.npu_swiglu(y)


class Linear310P(AscendLinear):
    swiglu = Linear.swiglu  # npu_swiglu is not documented for this chip
