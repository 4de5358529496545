"""As compile_for.py, for quantised linear layers and experts.

python -m tests.gpu.compile_quantised TARGET [CASE [ROWS ...]]
"""

import dataclasses
import json
import sys

from ferrule.backend import ExpertsSpec, Format
from ferrule_gpu.moe import GpuExperts
from ferrule_gpu.quantised import GpuQuantisedLinear
from tests.gpu.compile_for import BF16, absent_platform, described, loaded, meta
from tests.gpu.mixtures import MIXTURES
from tests.gpu.models import MODELS

FP8, INT8 = (Format(codes, narrow_inputs=True) for codes in ("fp8", "int8"))
FP8_GROUPS, INT4 = Format("fp8", 128, narrow_inputs=True), Format("int4", 128, zeros=True)
LLAMA = [*MODELS["llama-3.1-8b"].linears().values()][:4]
QWEN, GPT_OSS = (MIXTURES[name][1:] for name in ("qwen3-30b-a3b", "gpt-oss-20b"))
CASES = {
    "fp8": (FP8, LLAMA),
    "int8": (INT8, LLAMA),
    "int4": (INT4, LLAMA),
    "fp8-groups": (FP8_GROUPS, LLAMA),
    "int4-order": (Format("int4", 32, order=True), LLAMA),
    "fp8-experts": (FP8_GROUPS, QWEN),
    "int4-experts": (INT4, QWEN),
    "fp4-experts": (Format("fp4", 32), GPT_OSS),
}
ROWS = 1, 16, 32, 64, 128, 256, 512, 1024, 2048


def run(spec, rows, platform):
    if isinstance(spec, ExpertsSpec):
        x, ids = meta(rows, spec.width, dtype=BF16), meta(rows, spec.top_k)
        loaded(GpuExperts, spec, platform)(x, ids, ids.float(), x)
    else:
        residual = meta(rows, spec.out_features, dtype=BF16) if spec.residual else None
        layer = loaded(GpuQuantisedLinear, spec, platform)
        layer(meta(rows, spec.in_features, dtype=BF16), residual)


def main(target, name=None, *only):
    report = []
    for form, specs in [CASES[name]] if name else CASES.values():
        platform = absent_platform(target)
        for spec in specs:
            for rows in map(int, only or ROWS):
                run(dataclasses.replace(spec, format=form), rows, platform)
        report += described(platform)
    print(json.dumps(report, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
