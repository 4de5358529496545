"""The schemes whose codes are small floating-point numbers."""

from typing import Literal

import torch

from ferrule.backend import Format, Quantised
from ferrule.checks import Positive
from ferrule.models.quantisation.scheme import Fetch, Has, Scheme, by_row, listed


class Fp8(Scheme, kw_only=True):
    """With a scale for each tensor, row or block, as DeepSeek's, Qwen's and Meta's are."""

    weight_block_size: tuple[Positive, Positive] | None = None
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    modules_to_not_convert: list[str] | None = None

    names = "fp8", "fbgemm_fp8"
    # The first is a scale too, despite its name. The last is for experts that are stacked.
    marks = ".weight_scale_inv", ".weight_scale", "_scale_inv"
    aliases = {"ignored_layers": "modules_to_not_convert"}
    fixed = {
        "fmt": ("e4m3", "float8_e4m3fn"),
        "scale_fmt": ("float", "ue8m0"),
        "store_dtype": (),
        "expert_dtype": ("fp8",),
    }

    def expects(self, module: str) -> bool:
        return not listed(module, self.modules_to_not_convert)

    def format(self, module: str, has: Has) -> Format:
        return Format("fp8", (self.weight_block_size or (None, None))[1], narrow_inputs=True)

    def read(self, module: str, has: Has, fetch: Fetch) -> Quantised:
        mark = next(filter(has, self.marks))
        codes = fetch(".weight" if mark.startswith(".") else "", torch.float8_e4m3fn)
        wide = torch.float32, torch.bfloat16, torch.float16
        scales = fetch(mark, *wide, torch.uint8, torch.float8_e8m0fnu)
        if scales.dtype == torch.uint8:
            scales = (scales.float() - 127).exp2()
        height = (self.weight_block_size or (None, None))[0]
        return Quantised(codes, by_row(scales.float(), codes, height))


class Mxfp4(Scheme, kw_only=True):
    """The experts of gpt-oss."""

    names = ("mxfp4",)
    marks = ("_blocks",)
    transposes = True

    def expects(self, module: str) -> bool:
        return ".experts." in module

    def format(self, module: str, has: Has) -> Format:
        return Format("fp4", 32)

    def read(self, module: str, has: Has, fetch: Fetch) -> Quantised:
        return Quantised(fetch("_blocks", torch.uint8).flatten(-2), fetch("_scales", torch.uint8))
