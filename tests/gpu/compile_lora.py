"""As compile_for.py, for LoRA.

python -m tests.gpu.compile_lora TARGET [MODEL SLOTS RANK TOKENS ...]
"""

import json
import sys

from ferrule.backend import Adapters
from ferrule_gpu.lora import GpuLora
from tests.gpu.compile_for import BF16, absent_platform, described, loaded, meta
from tests.gpu.lora_rig import operations, spec_over
from tests.gpu.models import MODELS

EVERY = [
    ("llama-3.1-8b", 8, 16, 64, 2048, 8192),
    ("llama-3.1-8b", 64, 512, 64, 8192),
    ("smollm2-135m", 1, 8, 1, 2048),
]


def compile_all(platform, name, slots, rank, *sizes):
    for linear, widths in operations(MODELS[name]).values():
        spec = spec_over(linear, slots, rank * len(widths))
        lora = loaded(GpuLora, spec, platform)
        for tokens in sizes:
            x, product = (meta(tokens, n, dtype=BF16) for n in (spec.in_features, sum(widths)))
            adapters = Adapters(meta(tokens), meta(tokens), meta(slots + 1))
            lora(x, product, adapters, product if spec.residual else None)


def main(target, name=None, *numbers):
    platform = absent_platform(target)
    for case in [(name, *map(int, numbers))] if name else EVERY:
        compile_all(platform, *case)
    print(json.dumps(described(platform)))


if __name__ == "__main__":
    main(*sys.argv[1:])
