"""Rounding to int8, and the products with one quantised matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..memory import place
from .limits import CHIP, HALVES, reference, require, require_one_dtype, require_unset

# The schemas take a dtype as its number in c10.
_QINT8 = 12
_HALVES: dict[object, torch.dtype] = {5: torch.float16, 15: torch.bfloat16}


@reference("npu::npu_dynamic_quant", "A2", "A3")
def dynamic_quant(input: Tensor, dst_type: int | None, **rest: object) -> tuple[Tensor, Tensor]:
    require_unset(rest)
    require(dst_type is None, "int8, to be modelled")
    require(input.dtype in HALVES, "float16 or bfloat16")
    require(input.dim() > 1 and place(input) == "ND", "at least 2 dimensions, in ND")
    return _by_rows(input.float())


@reference("npu::npu_dequant_swiglu_quant", "A2", "A3")
def dequant_swiglu_quant(
    x: Tensor, activate_left: bool, quant_mode: int, swiglu_mode: int, **rest: object
) -> tuple[Tensor, Tensor]:
    require_unset(rest)
    modes = x.dtype in HALVES, quant_mode, swiglu_mode
    require(modes == (True, 1, 0), "16-bit rows, plain SwiGLU and dynamic scales, to be modelled")
    require(x.dim() == 2 and x.shape[1] % 2 == 0 and place(x) == "ND", "2-D rows of an even width")
    left, right = x.float().chunk(2, dim=1)
    return _by_rows(F.silu(left) * right if activate_left else F.silu(right) * left)


@reference("npu::npu_quantize", "A2", "A3", "310P")
def quantize(
    input: Tensor, scales: Tensor, dtype: object, axis: int, div_mode: bool, **rest: object
) -> Tensor:
    require_unset(rest)
    modes = input.dim(), axis, div_mode, dtype
    require(modes == (2, 1, True, _QINT8), "columns divided into int8, to be modelled")
    require(input.is_floating_point() and place(input) == "ND", "floating-point numbers in ND")
    require(scales.dtype in (torch.float32, torch.bfloat16), "float32 or bfloat16 scales")
    require(scales.shape == input.shape[1:], "a scale for each column")
    return _rounded(input.float() / scales)


@reference("npu::npu_quant_matmul", "A2", "A3")
def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    pertoken_scale: Tensor,
    bias: Tensor | None,
    output_dtype: int | None,
    **rest: object,
) -> Tensor:
    require_unset(rest)
    require(x1.dim() == x2.dim() == 2 and place(x1) == "ND", "2-D operands, the first in ND")
    require(max(x1.shape[1], x2.shape[1]) <= 65535, "last dimensions of at most 65535")
    require(scale.shape == x2.shape[1:], "a scale for each output")
    dtype = scaled_dtype(x1, x2, pertoken_scale, output_dtype)
    fits = scale.dtype == torch.float32 or scale.dtype == dtype == torch.bfloat16
    require(fits, "float32 scales, or bfloat16 for bfloat16")
    y = (x1.double() @ x2.double()).float() * scale * pertoken_scale[:, None]
    if bias is not None:
        require(bias.dtype in (torch.float32, torch.bfloat16), "a float32 or bfloat16 bias")
        require(bias.shape == scale.shape, "a bias for each output")
        y += bias
    return y.to(dtype)


@reference("npu::npu_weight_quant_batchmatmul", "A2", "A3", "310P")
def weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None,
    bias: Tensor | None,
    antiquant_group_size: int,
    inner_precise: int,
    **rest: object,
) -> Tensor:
    require_unset(rest)
    require(inner_precise == 0, "the precise mode, to be modelled")
    require(x.dim() == weight.dim() == 2 and x.numel(), "2-D operands that are not empty")
    require(x.is_contiguous() or x.mT.is_contiguous(), "rows or their transpose")
    require(place(x) == place(weight) == "ND", "the ND format, outside a compiled graph")
    require(CHIP != "310P" or weight.dtype == torch.int8, "int8 on this chip")
    codes = unpacked(weight)
    inputs, outputs = codes.shape
    require(max(inputs, outputs) <= 65535, "sides of at most 65535")
    group = antiquant_group_size or inputs  # the adapter has checked it
    require(antiquant_scale.shape == (-(-inputs // group), outputs), "a scale for each group")
    y = x.float() @ widened(codes, antiquant_scale, antiquant_offset, group, x.dtype)
    if bias is not None:
        dtype = torch.float16 if x.dtype == torch.float16 else torch.float32
        require(bias.dtype == dtype, "a float16 bias for float16, and float32 for bfloat16")
        require(bias.shape == (outputs,) and bias.is_contiguous(), "a bias for each output")
        y += bias
    return y.to(x.dtype)


def scaled_dtype(x: Tensor, weight: Tensor, row_scales: Tensor, code: object) -> torch.dtype:
    """Checks a product of int8 with int8, and gives the dtype of its output."""
    require(x.dtype == weight.dtype == torch.int8, "int8 operands, to be modelled")
    require(code in _HALVES, "a 16-bit output, to be modelled")
    require(row_scales is not None and row_scales.shape == x.shape[:1], "a scale for each row")
    require(row_scales.dtype == torch.float32, "float32 scales for the rows")
    return _HALVES[code]


def unpacked(weight: Tensor) -> Tensor:
    """An int32 holds eight signed int4 for neighbouring outputs, the first lowest."""
    require(weight.dtype in (torch.int8, torch.int32), "int8 weights, or int4 in int32")
    require(weight.is_contiguous() or weight.mT.is_contiguous(), "a weight or its transpose")
    if weight.dtype == torch.int8:
        return weight
    require(weight.is_contiguous(), "int4 that is not transposed, to be modelled")
    return (weight[..., None] << torch.arange(28, -1, -4, dtype=torch.int32) >> 28).flatten(-2)


def widened(
    codes: Tensor, scales: Tensor, offsets: Tensor | None, group: int, dtype: torch.dtype
) -> Tensor:
    """Codes of [..., inputs, outputs] with scales of [..., groups, outputs], as float32."""
    offsets = torch.zeros_like(scales) if offsets is None else offsets
    require_one_dtype(scales, offsets)
    require(scales.dtype == dtype and dtype in HALVES, "scales in the input's 16-bit dtype")
    require(offsets.shape == scales.shape, "an offset for each scale")
    groups = torch.arange(codes.shape[-2]) // group
    return ((codes + offsets[..., groups, :]) * scales[..., groups, :]).float()


def _by_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(dim=-1) / 127
    return _rounded(x / scales[..., None]), scales


def _rounded(x: Tensor) -> Tensor:
    return x.round().clamp(-128, 127).to(torch.int8)
