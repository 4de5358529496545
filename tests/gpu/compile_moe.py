"""As compile_for.py, for mixtures of experts.

python -m tests.gpu.compile_moe TARGET [MODEL [TOKENS ...]]
"""

import json
import sys

from ferrule.worker.shapes import round_up
from ferrule_gpu.moe import GpuExperts, GpuRouter
from tests.gpu.compile_for import absent_platform, described, loaded, meta
from tests.gpu.mixtures import MIXTURES, step_with


def compile_all(target, name, sizes):
    platform = absent_platform(target)
    router, experts = map(loaded, (GpuRouter, GpuExperts), MIXTURES[name], [platform] * 2)
    for tokens in sizes:
        x = meta(tokens, router.spec.width, dtype=router.spec.dtype)
        experts(*router(x, step_with(meta(1))), x)
    return described(platform)


def main(target, name=None, *only):
    sizes = list(map(int, only)) or sorted({round_up(n) for n in range(1, 8193)})
    models = [name] if name else MIXTURES
    print(json.dumps([each for model in models for each in compile_all(target, model, sizes)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
