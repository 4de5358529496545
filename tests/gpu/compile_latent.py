"""As compile_for.py, for latent attention: python -m tests.gpu.compile_latent TARGET [HEADS ...]"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

from ferrule.backend import Step
from ferrule.worker.shapes import Shapes
from ferrule_gpu.latent import GpuLatent
from tests.gpu.compile_for import BF16, absent_platform, describe, loaded, meta
from tests.gpu.latent_rig import PUBLISHED


def run(spec, shape, platform):
    kernel = loaded(GpuLatent, spec, platform)
    kernel.rope = meta(shape.context, spec.rope_size, dtype=torch.float32)
    kernel.cache = kernel.allocate(2**15)  # over 2 GiB, which some compilers address differently
    ints, plan = meta(shape.tokens), meta(kernel.plan_size(shape))
    step = Step(ints, ints, ints, ints, meta(shape.requests, 8), shape, None, plan, None, meta(1))
    widths = [spec.heads * (spec.key_size + spec.rope_size), spec.latent_size + spec.rope_size]
    kernel(*meta(shape.tokens, sum(widths), dtype=BF16).split(widths, dim=1), step)


def stack_bytes(kernel):
    """NVIDIA's spills, which its assembler alone knows."""
    if "cubin" not in kernel.asm:
        return 0
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def main(target, *models):
    platform = absent_platform(target)
    for model in models or PUBLISHED:
        for shape in Shapes(2048, 512, 32768).every():
            run(PUBLISHED[model], shape, platform)
    launcher = platform.launcher
    found = zip(launcher.compiled, launcher.configurations.values(), strict=True)
    print(json.dumps([describe(k, c) | {"stack_bytes": stack_bytes(k)} for k, c in found]))


if __name__ == "__main__":
    main(*sys.argv[1:])
