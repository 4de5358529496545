"""compressed-tensors, which llm-compressor writes."""

from typing import Any, Literal

import msgspec
import torch

from ferrule.backend import Format, Quantised
from ferrule.checks import Positive
from ferrule.errors import FerruleError
from ferrule.models.quantisation.scheme import (
    Fetch,
    Has,
    Scheme,
    as_signed,
    by_row,
    listed,
    matches,
    order_of,
    packed_codes,
    unpacked,
)

_LAYOUTS = {
    *("float-quantized", "int-quantized", "naive-quantized"),
    *("pack-quantized", "mxfp4-pack-quantized"),
}


class _Numbers(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Positive, Positive] | str | None = None

    @property
    def codes(self) -> str:
        kind = self.type.lower()
        return f"{'fp' if kind == 'float' else kind}{self.num_bits}"

    @property
    def block(self) -> tuple[int | None, int | None]:
        """The rows and the columns that share a scale, where that is more than one and not all."""
        if self.strategy != "block" or self.block_structure is None:
            return None, max(self.group_size or 0, 0) or None
        if isinstance(self.block_structure, str):
            height, width = map(int, self.block_structure.split("x"))
            return height, width
        return self.block_structure


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    output_activations: Any = None
    format: str | None = None


class CompressedTensors(Scheme, kw_only=True):
    config_groups: dict[str, _Group] = {}
    layout: str = "fakequant"
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None

    names = ("compressed-tensors",)
    marks = (".weight_scale",)
    aliases = {"format": "layout"}
    fixed = {"transform_config": ({},), "moe_sparsity_config": ({},)}

    def check(self) -> None:
        if (sparse := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise FerruleError(f"sparsity_config with format={sparse!r} is not supported")
        for name, group in self.config_groups.items():
            weights, layout = group.weights, group.format or self.layout
            if weights is None:
                continue
            if layout not in _LAYOUTS:
                raise FerruleError(f"format={layout!r} is not supported")
            if weights.strategy not in (None, "tensor", "channel", "group", "block"):
                raise FerruleError(f"{name} has strategy={weights.strategy!r}, not supported")
            if weights.codes not in ("fp8", "int8", "int4", "fp4"):
                raise FerruleError(f"{name} has {weights.codes} weights, which are not supported")
            if group.output_activations:
                raise FerruleError(f"{name} has output_activations, which are not supported")

    def expects(self, module: str) -> bool:
        return self._group(module) is not None and not listed(module, self.ignore)

    def format(self, module: str, has: Has) -> Format:
        weights, inputs = self._numbers(module)
        codes: Literal["fp8", "int8", "int4", "fp4"] = weights.codes  # type: ignore[assignment]
        narrow = weights.num_bits == 8 and inputs is not None and inputs.codes == codes
        group, zeros = weights.block[1], not weights.symmetric and codes.startswith("int")
        return Format(codes, group, zeros, bool(group) and has(".weight_g_idx"), narrow)

    def read(self, module: str, has: Has, fetch: Fetch) -> Quantised:
        form, (weights, _) = self.format(module, has), self._numbers(module)
        if form.codes == "fp4":
            return Quantised(*(fetch(f".weight_{x}", torch.uint8) for x in ("packed", "scale")))
        bits, height, zeros, order = weights.num_bits, weights.block[0], None, None
        if has(".weight_packed"):
            rows, columns = fetch(".weight_shape", torch.int64, torch.int32).tolist()
            fields = unpacked(fetch(".weight_packed", torch.int32), bits)[:, :columns]
        elif form.codes == "fp8":
            fields = fetch(".weight", torch.float8_e4m3fn)
        else:
            fields = _unsigned(fetch(".weight", torch.int8), bits)
        if form.zeros:
            zeros = fetch(".weight_zero_point", torch.int8, torch.int32)
            is_packed = zeros.dtype == torch.int32
            zeros = unpacked(zeros.T, bits).T[:rows] if is_packed else _unsigned(zeros, bits)
            zeros = by_row(as_signed(zeros.contiguous(), bits), fields, height)
        if form.order and form.group:
            groups = fetch(".weight_g_idx", torch.int32, torch.int64)
            if groups.min() < 0:  # it was never filled in
                groups = torch.arange(len(groups), device=groups.device) // form.group
            fields = fields[:, order := order_of(groups, form.group)]
        codes = fields if form.codes == "fp8" else packed_codes(fields, bits)
        return Quantised(codes, by_row(fetch(".weight_scale").float(), codes, height), zeros, order)

    def _numbers(self, module: str) -> tuple[_Numbers, _Numbers | None]:
        if (group := self._group(module)) is None or group.weights is None:
            raise FerruleError(f"{module} is quantised, but none of config_groups targets it")
        return group.weights, group.input_activations

    def _group(self, module: str) -> _Group | None:
        """By name, else by pattern, else by class."""
        groups = {t: g for g in self.config_groups.values() if g.weights for t in g.targets}
        patterns = (t for t in sorted(groups) if t.startswith("re:") and matches(t[3:], module))
        kind = "Embedding" if module.endswith("embed_tokens") else "Linear"
        return groups.get(module) or groups.get(next(patterns, kind))


def _unsigned(values: torch.Tensor, bits: int) -> torch.Tensor:
    return values.view(torch.uint8) + 2 ** (bits - 1)
