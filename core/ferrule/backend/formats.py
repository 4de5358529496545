"""The few forms of quantised matrix, into which the loader turns every checkpoint's."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend.kernel import Spec, Weights

Codes = Literal["fp8", "int8", "int4", "fp4"]
"""fp8: the bits of float8_e4m3fn, as uint8. int8: itself.

int4 and fp4 have two in a uint8, the first in the low half. int4 counts from 0 to 15, and has 8
for its zero unless there are `zeros`. fp4 has a sign, two bits of exponent and one of fraction.
"""

LARGEST: dict[Codes, float] = {"fp8": 448, "int8": 127, "int4": 7, "fp4": 6}
_FP4 = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def paired(nibbles: Tensor) -> Tensor:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def unpaired(octets: Tensor) -> Tensor:
    return torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)


def encode(x: Tensor, codes: Codes) -> Tensor:
    """To the nearest code. int4 is given as it counts."""
    if codes == "fp8":  # by arithmetic, since not every device has the type
        size = x.float().abs().clamp_(max=448)
        exponent = size.log2().floor_().clamp_(min=-6)
        eighths = size.div_((exponent - 3).exp2_()).round_()
        return (eighths + 8 * (exponent + 6) + 128 * x.signbit()).to(torch.uint8)
    if codes == "int8":
        return x.round().clamp(-128, 127).to(torch.int8)
    if codes == "fp4":
        values = x.new_tensor(_FP4)
        x = torch.bucketize(x.abs(), (values[1:] + values[:-1]) / 2) + 8 * (x < 0)
    return paired(x.round().clamp(0, 15).to(torch.uint8))


def decode(x: Tensor, codes: Codes) -> Tensor:
    """To float32."""
    if codes == "fp8":  # by way of float16's bits, which every device has
        return (x.view(torch.int8).short() << 7 & ~0x4000).view(torch.float16).float().mul_(256)
    if codes == "int8":
        return x.float()
    halves = unpaired(x)
    if codes == "int4":
        return halves.float()
    return (halves.short() << 12 >> 3 & ~0x7000).view(torch.float16).float().mul_(2**14)


class Quantised(NamedTuple):
    """A matrix, or one for each expert. An element is (code - zero) * scale."""

    codes: Tensor
    """[rows, columns], or half the columns."""
    scales: Tensor
    """float32 [rows, groups]. For fp4 they are uint8, and e stands for 2 ** (e - 127)."""
    zeros: Tensor | None = None
    """int8 [rows, groups]"""
    order: Tensor | None = None
    """int32 [columns] The input that each column multiplies."""

    @classmethod
    def named(cls, weights: Weights, name: str) -> "Quantised":
        """The codes have the matrix's own name, and the rest such names as `weight_scales`."""
        extras = (weights.get(f"{name}_{field}") for field in ("zeros", "order"))
        return cls(weights[name], weights[f"{name}_scales"], *extras)

    def as_weights(self, name: str) -> Weights:
        parts = {f"{name}_{field}": x for field, x in self._asdict().items() if x is not None}
        return {name: parts.pop(f"{name}_codes"), **parts}

    def select(self, expert: int) -> "Quantised":
        return self.map(lambda part: part[expert])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantised":
        extras = (None if part is None else change(part) for part in self[2:])
        return Quantised(change(self.codes), change(self.scales), *extras)


@dataclasses.dataclass(frozen=True)
class Format:
    """Its features are the name of its codes, and `groups`, `zeros` and `order`."""

    codes: Codes
    group: int | None = None
    """So many columns share a scale, though a row's last group may be short. By default, all."""
    zeros: bool = False
    order: bool = False
    narrow_inputs: bool = False
    """A kernel may, but need not, round its input to these codes too. It then gives each row, or
    each group of a row, a scale that suits its largest element."""

    @property
    def features(self) -> set[str]:
        has = {self.codes: True, "groups": self.group, "zeros": self.zeros, "order": self.order}
        return {name for name in has if has[name]}

    @property
    def bits(self) -> int:
        return 4 if self.codes in ("int4", "fp4") else 8

    def outline(self, shape: tuple[int, ...]) -> Quantised:
        """Tensors without data, for a matrix of this shape."""
        *experts, rows, columns = shape
        groups = -(-columns // (self.group or columns))

        def part(dtype: torch.dtype, *size: int) -> Tensor:
            return torch.empty(*experts, *size, dtype=dtype, device="meta")

        stored = columns * self.bits // 8
        return Quantised(
            part(torch.int8 if self.codes == "int8" else torch.uint8, rows, stored),
            part(torch.uint8 if self.codes == "fp4" else torch.float32, rows, groups),
            part(torch.int8, rows, groups) if self.zeros else None,
            part(torch.int32, columns) if self.order else None,
        )

    def shape_of(self, matrix: Quantised) -> tuple[int, ...]:
        *outer, stored = matrix.codes.shape
        return *outer, stored * 8 // self.bits

    def widen(self, matrix: Quantised) -> Tensor:
        """The float32 matrix that it stands for."""
        values, scales = decode(matrix.codes, self.codes), matrix.scales
        columns, groups = values.shape[-1], self.in_groups(values)
        if matrix.zeros is not None:
            groups -= matrix.zeros[..., None]
        elif self.codes == "int4":
            groups -= 8
        groups *= ((scales.float() - 127).exp2() if self.codes == "fp4" else scales)[..., None]
        values = groups.flatten(-2)[..., :columns]
        if matrix.order is None:
            return values
        return values.take_along_dim(matrix.order.argsort()[..., None, :], dim=-1)

    def in_groups(self, x: Tensor) -> Tensor:
        """[..., columns] as [..., groups, group], filled up with zeros."""
        size = self.group or x.shape[-1]
        spare = -x.shape[-1] % size
        return (F.pad(x, (0, spare)) if spare else x).unflatten(-1, (-1, size))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatrixSpec(Spec):
    """An operation whose large weights can be quantised."""

    format: Format | None = None

    @property
    def matrices(self) -> dict[str, tuple[int, ...]]:
        """Their shapes when they are not."""
        raise NotImplementedError

    @property
    def features(self) -> set[str]:
        return super().features - {"format"} | (self.format.features if self.format else set())

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.matrices | {name: tuple(x.shape) for name, x in self._outlines().items()}

    def weight_dtype(self, name: str) -> torch.dtype:
        part = self._outlines().get(name)
        return super().weight_dtype(name) if part is None else part.dtype

    def widen(self, weights: Weights, name: str, expert: int | None = None) -> Tensor:
        """One matrix among the weights, in `dtype`."""
        if self.format is None:
            return weights[name] if expert is None else weights[name][expert]
        matrix = Quantised.named(weights, name)
        return self.format.widen(matrix if expert is None else matrix.select(expert)).to(self.dtype)

    def _outlines(self) -> Weights:
        outlines: Weights = {}
        for name, shape in self.matrices.items():
            outlines |= self.format.outline(shape).as_weights(name) if self.format else {}
        return outlines
