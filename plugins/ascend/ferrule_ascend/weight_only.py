"""Products of 16-bit inputs with int8 or int4 weights, which the operators widen as they read."""

import torch
import torch_npu
from torch import Tensor

from ferrule.backend import ExpertsSpec, Linear, LinearSpec, MatrixSpec, Quantised, Weights
from ferrule_ascend.experts import AscendExperts, Product
from ferrule_ascend.linear import AscendLinear, refuse_quantised

_FORMATS = {"int8", "int4", "groups", "zeros"}
_SIGN_BITS = 0x88888888 - 2**32


def _refuse(spec: MatrixSpec) -> str | None:
    if "int4" in spec.features and any(shape[-2] % 8 for shape in spec.matrices.values()):
        return "needs outputs in multiples of 8 for int4"
    return refuse_quantised(spec)


def _operands(matrix: Quantised, dtype: torch.dtype) -> Quantised:
    """With the outputs last, signed codes, and zeros that are to be added."""
    codes, middle = matrix.codes.contiguous().mT, 0
    if codes.dtype == torch.uint8:
        codes, middle = _in_eights(codes), 8
    elif matrix.scales.shape[-1] > 1:  # the transposed view is advised only without groups
        codes = codes.contiguous()
    scales = matrix.scales.mT.contiguous().to(dtype)
    offsets = None if matrix.zeros is None else middle - matrix.zeros.mT.contiguous().to(dtype)
    return Quantised(codes, scales, offsets)


def _in_eights(pairs: Tensor) -> Tensor:
    """From bytes that hold two inputs' codes, to int32 that hold eight outputs' less 8."""
    a, b = pairs[..., ::2], pairs[..., 1::2]
    turned = torch.stack([a & 0x0F | b << 4, a >> 4 | b & 0xF0], dim=-2).flatten(-3, -2)
    return turned.contiguous().view(torch.int32) ^ _SIGN_BITS


class WeightOnlyLinear(AscendLinear):
    """The weights stay row-major: outside its compiler, torch_npu has no such product for NZ."""

    handles = AscendLinear.handles | _FORMATS

    @classmethod
    def refuses(cls, spec: LinearSpec) -> str | None:
        if spec.format and (spec.format.group or 0) % 32:
            return "needs groups of a multiple of 32"
        return _refuse(spec) or super().refuses(spec)

    def pack(self, weights: Weights) -> Weights:
        if self.spec.bias and self.spec.dtype == torch.bfloat16:
            weights = weights | {"bias": weights["bias"].float()}
        matrix = _operands(Quantised.named(weights, "weight"), self.spec.dtype)
        return weights | matrix.as_weights("weight")

    def matmul(self, x: Tensor) -> Tensor:
        codes, scales, offsets, _ = Quantised.named(self.weights, "weight")
        group = self.spec.format.group if self.spec.format and len(scales) > 1 else 0
        return torch_npu.npu_weight_quant_batchmatmul(
            x.contiguous(), codes, scales, offsets, bias=self.bias, antiquant_group_size=group
        )


class WeightOnly310P(WeightOnlyLinear):
    handles = WeightOnlyLinear.handles - {"int4"}
    swiglu = Linear.swiglu


class WeightOnlyExperts(AscendExperts):
    handles = AscendExperts.handles | _FORMATS

    @classmethod
    def refuses(cls, spec: ExpertsSpec) -> str | None:
        group = spec.format.group if spec.format else None
        if group and ("int8" in spec.features or spec.width % group or spec.inner % group):
            return "takes groups only for int4, and of a size that divides the inputs"
        return _refuse(spec) or super().refuses(spec)

    def pack(self, weights: Weights) -> Weights:
        for name in self.spec.matrices:
            codes, scales, offsets, _ = _operands(Quantised.named(weights, name), self.spec.dtype)
            offsets = torch.zeros_like(scales) if offsets is None else offsets
            matrix = Quantised(codes, scales.squeeze(1), offsets.squeeze(1))
            weights = weights | matrix.as_weights(name)
        return weights

    def transform(self, rows: Tensor, product: Product) -> Tensor:
        def widening(name: str, x: Tensor) -> Tensor:
            _, scales, offsets, _ = Quantised.named(self.weights, name)
            return product(name, x, antiquant_scale=[scales], antiquant_offset=[offsets])

        return super().transform(rows, widening)
