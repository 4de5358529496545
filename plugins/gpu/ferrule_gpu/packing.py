"""How a quantised matrix of N rows and K columns, or one for each expert, lies on a GPU.

`codes` is row-major. For int8 it is int8 [N, K]. For fp8 it is [N, K] of the card's own fp8, or
else uint8. The bits are always float8_e4m3fn's, without the negative zero, which is NaN to gfx942.
That card reads the rest as half their value, which the scales of its rounded inputs make up for.
For int4 and fp4 it is int32 [N, K / 8], and a word's nibbles, from the lowest up, are its columns
0, 2, 4, 6, 1, 3, 5, 7. So `word >> 4 * i & 0x000F000F` has columns 2i and 2i + 1 in its halves.

`scales` is int32 [groups, N], the bits of a float32. If the format has zeros, the lowest byte is
the zero, as an int8, and the scale is the word without it. For fp4 it is [ceil(groups / 4), N],
and a word's bytes, from the lowest up, are the exponents of four groups.

`order` is as it was given.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import Format, MatrixSpec, Quantised, Weights
from ferrule_gpu.launcher import Target

FEATURES = frozenset({"fp8", "int8", "int4", "fp4", "groups", "zeros", "order"})


def refuse_format(spec: MatrixSpec) -> str | None:
    form = spec.format
    if form is None:
        return None
    if any(shape[-1] % 8 for shape in spec.matrices.values()):
        return "needs a multiple of 8 inputs"
    if form.group and (form.group < 16 or form.group.bit_count() > 1):
        return "needs groups of a power of two from 16 up"
    if form.codes == "fp4" and form.group != 32:
        return "needs fp4 in groups of 32"
    if form.zeros and form.codes in ("fp8", "fp4"):
        return "has zeros only for integers"
    return None


def take(weights: Weights, name: str) -> Quantised:
    """Removes a matrix's parts from the weights."""
    matrix = Quantised.named(weights, name)
    for part in matrix.as_weights(name):
        del weights[part]
    return matrix


def pack(matrix: Quantised, form: Format, target: Target, paired: bool) -> Quantised:
    """If `paired`, the first half of the rows are gates, and each goes beside its value."""
    codes, scales = _codes(matrix.codes, form), _scales(matrix, form)
    if paired:
        codes, scales = (torch.stack(x.chunk(2, -2), -2).flatten(-3, -2) for x in (codes, scales))
    if form.codes == "fp8" and target.fp8:
        codes = codes.view(target.fp8)
    return Quantised(codes, scales.mT.contiguous(), order=matrix.order)


def _codes(codes: Tensor, form: Format) -> Tensor:
    if form.codes == "fp8":
        return codes.masked_fill(codes == 0x80, 0)
    if form.codes == "int8":
        return codes
    words = codes.view(torch.int32).clone()
    for distance, lower in (4, 0x00F000F0), (8, 0x0000FF00):  # swaps nibbles, and then bytes
        difference = (words >> distance).bitwise_xor_(words).bitwise_and_(lower)
        words ^= difference.mul_(1 + (1 << distance))
    return words


def _scales(matrix: Quantised, form: Format) -> Tensor:
    if form.codes == "fp4":
        return F.pad(matrix.scales, (0, -matrix.scales.shape[-1] % 4)).view(torch.int32)
    words = matrix.scales.view(torch.int32)
    if matrix.zeros is None:
        return words
    return (words + 0x80) & ~0xFF | matrix.zeros.view(torch.uint8)
