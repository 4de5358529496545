"""Published layers in the formats that they come in."""

import dataclasses

from ferrule.backend import Format
from tests.gpu.mixtures import MIXTURES
from tests.gpu.models import MODELS

FP8, INT8 = (Format(codes, narrow_inputs=True) for codes in ("fp8", "int8"))
FP8_GROUPS, INT4 = Format("fp8", 128, narrow_inputs=True), Format("int4", 128, zeros=True)
FP4, ORDERED = Format("fp4", 32), Format("int4", 32, order=True)
_LLAMA = [spec for name, spec in MODELS["llama-3.1-8b"].linears().items() if name != "head"]
_QWEN, _GPT_OSS = (MIXTURES[name][1:] for name in ("qwen3-30b-a3b", "gpt-oss-20b"))
PUBLISHED = {
    name: [dataclasses.replace(spec, format=form) for spec in specs]
    for name, form, specs in [
        ("fp8", FP8, _LLAMA),
        ("int8", INT8, _LLAMA),
        ("int4", INT4, _LLAMA),
        ("fp8-groups", FP8_GROUPS, _LLAMA),
        ("int4-order", ORDERED, _LLAMA),
        ("fp8-experts", FP8_GROUPS, _QWEN),
        ("int4-experts", INT4, _QWEN),
        ("fp4-experts", FP4, _GPT_OSS),
    ]
}
ROWS = 1, 16, 32, 64, 128, 256, 512, 1024, 2048
