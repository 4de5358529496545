"""As compile_for.py, for latent attention: python -m tests.gpu.compile_latent TARGET [HEADS ...]"""

import json
import sys

import torch

from ferrule.worker.shapes import Shapes
from ferrule_gpu.latent import GpuLatent
from tests.gpu.compile_for import BF16, absent_platform, described, loaded, meta, step_for
from tests.gpu.latent_rig import PUBLISHED


def run(spec, shape, platform):
    kernel = loaded(GpuLatent, spec, platform)
    kernel.rope = meta(shape.context, spec.rope_size, dtype=torch.float32)
    kernel.cache = kernel.allocate(2**15)  # over 2 GiB, which some compilers address differently
    step = step_for(kernel, shape)
    widths = [spec.heads * (spec.key_size + spec.rope_size), spec.latent_size + spec.rope_size]
    kernel(*meta(shape.tokens, sum(widths), dtype=BF16).split(widths, dim=1), step)


def main(target, *models):
    platform = absent_platform(target)
    for model in models or PUBLISHED:
        for shape in Shapes(2048, 512, 32768).every():
            run(PUBLISHED[model], shape, platform)
    print(json.dumps(described(platform)))


if __name__ == "__main__":
    main(*sys.argv[1:])
