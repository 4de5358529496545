"""What the ways of saving a quantised checkpoint have in common."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Protocol

import msgspec
import torch
from torch import Tensor

from ferrule.backend import Format, Quantised
from ferrule.backend.formats import paired, unpaired
from ferrule.errors import FerruleError


class Fetch(Protocol):
    def __call__(self, suffix: str, *dtypes: torch.dtype) -> Tensor:
        """One of a module's tensors, on the device. By default it must be of 16 bits or more."""


Has = Callable[[str], bool]
"""Whether a module has a tensor with this suffix."""


class Scheme(msgspec.Struct, kw_only=True):
    """A scheme declares the fields of quantization_config that it reads.

    Checkpoints' lists of what they leave unquantised are often wrong, so the tensors decide that.
    """

    names: ClassVar[Sequence[str]]
    """Its values of `quant_method`."""
    marks: ClassVar[Sequence[str]]
    """A module is quantised if it has one of these suffixes."""
    fixed: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Other fields that would change the mathematics, each with the values that do not."""
    aliases: ClassVar[dict[str, str]] = {}
    transposes: ClassVar[bool] = False
    """Its matrices are the transposes of the unquantised tensors that they stand for."""

    def check(self) -> None:
        """Raises an error that names whatever else is not supported."""

    def answers_to(self, quantization: str) -> bool:
        """vLLM adds the name of a kernel, as in "awq_marlin"."""
        return quantization == "moe_wna16" or any(name in quantization for name in self.names)

    def expects(self, module: str) -> bool:
        """Whether the config alone suggests that a module is quantised."""
        raise NotImplementedError

    def format(self, module: str, has: Has) -> Format:
        """Of a module that is quantised."""
        raise NotImplementedError

    def read(self, module: str, has: Has, fetch: Fetch) -> Quantised:
        raise NotImplementedError


def listed(module: str, entries: Iterable[str] | None) -> bool:
    """Whether an entry names the module or one around it, perhaps as a glob or after "re:"."""
    return any(
        matches(entry[3:], module)
        if entry.startswith("re:")
        else fnmatch.fnmatchcase(f".{module}.", f"*.{entry}.*")
        for entry in entries or ()
    )


def matches(pattern: str, module: str) -> bool:
    try:
        return re.match(pattern, module) is not None
    except re.error as error:
        raise FerruleError(f"{pattern!r} is not a regular expression: {error}") from None


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields of int32 words, from the low bits up, along the last dimension."""
    octets = words.contiguous().view(torch.uint8)
    return unpaired(octets) if bits == 4 else octets


def packed_codes(fields: Tensor, bits: int) -> Tensor:
    """The contract's codes, from unsigned fields."""
    return paired(fields) if bits == 4 else as_signed(fields, bits)


def as_signed(fields: Tensor, bits: int) -> Tensor:
    """Unsigned codes or zeros as the contract counts them: from 0 in 4 bits, and from -128 in 8."""
    return (fields ^ 128 if bits == 8 else fields).view(torch.int8)


def by_row(values: Tensor, codes: Tensor, height: int | None = None) -> Tensor:
    """[rows, groups], from one value in all, one for each row, or one for each block of rows."""
    rows = codes.shape[-2]
    if height:
        return values.repeat_interleave(height, dim=-2)[..., :rows, :]
    if values.numel() == codes.shape[:-2].numel():
        return values.view(*codes.shape[:-2], 1, 1).expand(*codes.shape[:-1], 1)
    return values.view(*codes.shape[:-1], -1)


def order_of(groups: Tensor, size: int) -> Tensor:
    """That which puts each group's columns side by side, given the group of each column."""
    ranked, order = groups.sort(stable=True)
    if not torch.equal(ranked.long(), torch.arange(len(groups), device=groups.device) // size):
        raise FerruleError(f"its g_idx does not put {size} columns in each group")
    return order.int()
