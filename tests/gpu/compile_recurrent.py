"""Compiles the recurrent kernels for a GPU that is absent, as `compile_for` does the others.

python -m tests.gpu.compile_recurrent TARGET [MODEL ...]
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

from ferrule.backend import Step
from ferrule.worker.shapes import Shapes
from ferrule_gpu.recurrent import GpuRecurrent
from tests.gpu.compile_for import absent_platform, describe, meta
from tests.gpu.recurrent_rig import MODELS


def run(model, shape, platform):
    spec, words = model.spec, model.block_words
    kernel = GpuRecurrent(spec, platform)
    weights = spec.weight_shapes.items()
    kernel.load({name: meta(*size, dtype=spec.weight_dtype(name)) for name, size in weights})
    kernel.blocks = meta(2**16, words, dtype=torch.float32)
    ints, table = meta(shape.tokens), meta(shape.requests, 2 * -(-kernel.state_size // words))
    step = Step(ints, ints, ints, ints, table, shape, None, ints, None, meta(1))
    kernel(meta(shape.tokens, spec.in_features, dtype=spec.dtype), step)


def stack_bytes(kernel):
    """Where NVIDIA's assembler spills."""
    if "cubin" not in kernel.asm:
        return 0
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def describe_more(kernel, constants):
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    wide_stores = bool(re.search(r"st\.global\.v4|_store_dwordx4", assembly))
    more = {"stack_bytes": stack_bytes(kernel), "wide_stores": wide_stores}
    return describe(kernel, constants) | more


def main(target, *names):
    platform = absent_platform(target)
    for name in names or MODELS:
        for shape in Shapes(2048, 512, 1024).every():
            run(MODELS[name], shape, platform)
    launcher = platform.launcher
    print(json.dumps(list(map(describe_more, launcher.compiled, launcher.configurations.values()))))


if __name__ == "__main__":
    main(*sys.argv[1:])
