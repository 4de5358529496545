"""Compiles the recurrent kernels for a GPU that is absent, as `compile_for` does the others.

python -m tests.gpu.compile_recurrent TARGET [MODEL ...]
"""

import json
import sys

import torch

from ferrule.worker.shapes import Shapes
from ferrule_gpu.recurrent import GpuRecurrent
from tests.gpu.compile_for import absent_platform, described, loaded, meta, step_for
from tests.gpu.recurrent_rig import MODELS


def run(model, shape, platform):
    spec, words = model.spec, model.block_words
    kernel = loaded(GpuRecurrent, spec, platform)
    kernel.blocks = meta(2**16, words, dtype=torch.float32)
    step = step_for(kernel, shape, 2 * -(-kernel.state_size // words))
    kernel(meta(shape.tokens, spec.in_features, dtype=spec.dtype), step)


def main(target, *names):
    platform = absent_platform(target)
    for name in names or MODELS:
        for shape in Shapes(2048, 512, 1024).every():
            run(MODELS[name], shape, platform)
    print(json.dumps(described(platform)))


if __name__ == "__main__":
    main(*sys.argv[1:])
