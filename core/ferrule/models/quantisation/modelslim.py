"""ModelSlim, whose description gives a type for every tensor."""

from typing import Any

import torch

from ferrule.backend import Format, Quantised
from ferrule.errors import FerruleError
from ferrule.models.quantisation.scheme import Fetch, Has, Scheme, by_row

_TYPES = "FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16"


class ModelSlim(Scheme, kw_only=True):
    settings: dict[str, Any]

    names = ("modelslim",)
    marks = ".weight_scale", ".deq_scale"
    fixed = {
        "group_size": (0, -1),
        "fa_quant_type": (),
        "indexer_quant_type": (),
        "metadata": ({},),
    }

    def check(self) -> None:
        for name, kind in self.settings.items():
            if name.endswith(".weight") and kind not in _TYPES:
                raise FerruleError(f"{name} has the type {kind!r}, which is not supported")

    def answers_to(self, quantization: str) -> bool:
        """vLLM goes by the name of the vendor's plugin."""
        return quantization not in ("fp8", "int8", "int4")

    def expects(self, module: str) -> bool:
        return self.settings.get(f"{module}.weight", "FLOAT") != "FLOAT"

    def format(self, module: str, has: Has) -> Format:
        weights_only = self.settings.get(f"{module}.weight") == "W8A16"
        return Format("int8", zeros=weights_only, narrow_inputs=not weights_only)

    def read(self, module: str, has: Has, fetch: Fetch) -> Quantised:
        codes = fetch(".weight", torch.int8)
        if not has(".weight_scale"):
            # The product of both scales. For a float16 model it is in the low half of an integer.
            both = fetch(".deq_scale", torch.float32, torch.int64).view(torch.float32)
            scales = both.view(len(codes), -1)[:, :1] / fetch(".input_scale").float()
            return Quantised(codes, scales)
        matrix = Quantised(codes, by_row(fetch(".weight_scale").float(), codes))
        if has(".weight_offset"):
            zeros = by_row(fetch(".weight_offset"), codes).to(torch.int8)
            if self.format(module, has).zeros:
                return matrix._replace(zeros=zeros)
            if zeros.any():
                raise FerruleError("W8A8 with a weight_offset is not supported")
        return matrix
