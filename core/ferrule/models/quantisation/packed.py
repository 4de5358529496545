"""AWQ and GPTQ, which pack the transposed matrix into 32-bit words."""

from typing import Annotated, Any, Literal

import torch
from msgspec import Meta

from ferrule.backend import Format, Quantised
from ferrule.checks import read_record
from ferrule.errors import FerruleError
from ferrule.models.quantisation.scheme import (
    Fetch,
    Has,
    Scheme,
    as_signed,
    listed,
    matches,
    order_of,
    packed_codes,
    unpacked,
)

GroupSize = Annotated[int, Meta(ge=-1, le=2**20)]
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq(Scheme, kw_only=True):
    bits: Literal[4] = 4
    group_size: GroupSize = 128
    modules_to_not_convert: list[str] | None = None

    names = ("awq",)
    marks = (".qweight",)
    aliases = {"w_bit": "bits", "q_group_size": "group_size"}
    fixed = {"zero_point": (True,), "version": ("gemm", "GEMM"), "format": ("gemm", "GEMM")}

    def expects(self, module: str) -> bool:
        return not listed(module, self.modules_to_not_convert)

    def format(self, module: str, has: Has) -> Format:
        return Format("int4", max(self.group_size, 0) or None, zeros=True)

    def read(self, module: str, has: Has, fetch: Fetch) -> Quantised:
        codes, zeros = (
            unpacked(fetch(suffix, torch.int32), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES]
            for suffix in (".qweight", ".qzeros")
        )
        codes, zeros = packed_codes(codes.flatten(1).T, 4), as_signed(zeros.flatten(1).T, 4)
        return Quantised(codes, fetch(".scales").T.float(), zeros)


class Gptq(Scheme, kw_only=True):
    bits: Literal[4, 8]
    group_size: GroupSize = -1
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq"
    dynamic: dict[str, dict[str, Any]] | None = None
    """Other settings for the modules that match a pattern."""

    names = ("gptq",)
    marks = (".qweight",)
    aliases = {"format": "checkpoint_format"}
    fixed = {"is_marlin_format": (False,), "pack_dtype": ("int32", "torch.int32"), "adapter": ({},)}

    def expects(self, module: str) -> bool:
        return not self._rule(module).startswith("-:")

    def format(self, module: str, has: Has) -> Format:
        own = {name: getattr(self, name) for name in self.__struct_fields__}
        used = read_record(Gptq, own | changes) if (changes := self._changes(module)) else self
        group = max(used.group_size, 0) or None
        order = used.desc_act and not used.static_groups and group is not None
        return Format("int4" if used.bits == 4 else "int8", group, not used.sym, order)

    def read(self, module: str, has: Has, fetch: Fetch) -> Quantised:
        form = self.format(module, has)
        bits, words = form.bits, fetch(".qzeros", torch.int32)
        if self.checkpoint_format == "gptq":  # one was taken from every field of the word at once
            words = words + (0x11111111 if bits == 4 else 0x01010101)
        zeros = unpacked(words, bits).T
        if not form.zeros and (zeros != 2 ** (bits - 1)).any():
            raise FerruleError("its zeros are not those that sym and checkpoint_format call for")
        fields, order = unpacked(fetch(".qweight", torch.int32).T, bits), None
        if form.group and (form.order or has(".g_idx")):
            order = order_of(fetch(".g_idx", torch.int32, torch.int64), form.group)
            if not form.order and (order.diff() != 1).any():
                raise FerruleError("its g_idx reorders the columns, but desc_act is off")
        return Quantised(
            packed_codes(fields[:, order] if form.order else fields, bits),
            fetch(".scales").T.float(),
            as_signed(zeros, bits) if form.zeros else None,
            order if form.order else None,
        )

    def _changes(self, module: str) -> dict[str, Any]:
        return (self.dynamic or {}).get(self._rule(module), {})

    def _rule(self, module: str) -> str:
        rules = self.dynamic or ()
        return next((r for r in rules if matches(r[2:] if r[1:2] == ":" else r, module)), "")
