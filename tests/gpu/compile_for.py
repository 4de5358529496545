"""Compiles what the rules pick for a GPU that is absent, and prints a JSON report.

    python -m tests.gpu.compile_for TARGET [MODEL [ROWS ...]]

It is a program of its own because Triton cannot both interpret and compile in one process.
"""

import json
import re
import subprocess
import sys
import tempfile
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from ferrule.backend import (
    Adjustments,
    EmbeddingSpec,
    Filters,
    NormSpec,
    SamplerSpec,
    Sampling,
    Step,
)
from ferrule.worker.shapes import Shapes
from ferrule_gpu import GpuPlatform
from ferrule_gpu.attention import GpuAttention
from ferrule_gpu.launcher import Launcher
from ferrule_gpu.linear import GpuLinear
from ferrule_gpu.rowwise import GpuEmbedding, GpuNorm
from ferrule_gpu.sampler import GpuSampler
from tests.gpu import hazards, rig
from tests.gpu.models import MODELS
from tests.rocm import cards

TARGETS = rig.TARGETS | cards.TARGETS
BF16 = torch.bfloat16
# These constants are the problem's size. They set strides and loop bounds, and no tile.
SIZES = {"N", "K", "V", "WIDTH", "HEADS", "KV_HEADS"}


class OnceEach(Launcher):
    """Compiles each configuration of a kernel, for the first problem that has it."""

    def __init__(self, target):
        super().__init__(target, torch.device("cpu"))
        self.compiled, self.configurations = [], {}

    def __call__(self, kernel, grid, *args, **constants):
        configuration = {name: value for name, value in constants.items() if name not in SIZES}
        key = kernel, str(configuration), tuple(argument is None for argument in args)
        if key not in self.configurations:
            self.configurations[key] = constants
            super().__call__(kernel, grid, *args, **constants)


def absent_platform(name):
    """Its kernels compile on meta tensors, and gather in `platform.launcher.compiled`."""
    backend = ("hip", name) if name in cards.TARGETS else ("cuda", int(name.removeprefix("sm_")))
    driver = types.SimpleNamespace(
        get_current_device=lambda: name,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*backend, TARGETS[name].warp_size),
    )
    triton.runtime.driver.set_active(driver)
    platform = GpuPlatform(name, torch.device("cpu"), TARGETS[name])
    platform.device, platform.launcher = torch.device("meta"), OnceEach(TARGETS[name])
    return platform


def meta(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def loaded(kernel, spec, platform):
    built, shapes = kernel(spec, platform), spec.weight_shapes
    built.load({name: meta(*shapes[name], dtype=spec.weight_dtype(name)) for name in shapes})
    return built


def step_for(kernel, shape, columns=8):
    ints, table, plan = (
        meta(shape.tokens),
        meta(shape.requests, columns),
        meta(kernel.plan_size(shape)),
    )
    return Step(ints, ints, ints, ints, table, shape, None, plan, None, meta(1))


def run_linear(spec, rows, platform):
    residual = meta(rows, spec.out_features, dtype=BF16) if spec.residual else None
    loaded(GpuLinear, spec, platform)(meta(rows, spec.in_features, dtype=BF16), residual)


def run_attention(spec, shape, platform):
    attention = loaded(GpuAttention, spec, platform)
    attention.rope = meta(shape.context, spec.head_size, dtype=torch.float32)
    attention.cache = attention.allocate(
        2**14
    )  # over 2 GiB, which some compilers address differently
    step = step_for(attention, shape)
    width = (spec.heads + 2 * spec.kv_heads) * spec.head_size
    attention(meta(shape.tokens, width, dtype=BF16), step)


def run_the_rest(model, platform):
    vocab_size, floats = model.vocab_size, meta(2, dtype=torch.float32)
    spec = EmbeddingSpec(dtype=BF16, vocab_size=vocab_size, width=model.width)
    hidden = loaded(GpuEmbedding, spec, platform)(meta(2))
    loaded(GpuNorm, NormSpec(dtype=BF16, width=model.width, eps=1e-6), platform)(hidden)
    spec = SamplerSpec(dtype=BF16, vocab_size=vocab_size, logprobs_mode="raw_logprobs")
    tables = (
        meta(2, vocab_size, dtype=dtype) for dtype in (torch.float32, torch.bool, torch.int32)
    )
    adjustments = Adjustments(meta(2), floats, floats, floats, *tables)
    sampling = Sampling(floats, floats, Filters(floats, meta(2), floats), adjustments, 5)
    GpuSampler(spec, platform)(meta(2, vocab_size, dtype=BF16), sampling)


def dumped(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(kernel.asm["cubin"])
        command = triton.knobs.nvidia.cuobjdump.path, option, file.name
        return subprocess.check_output(command, text=True)


def stack_bytes(kernel):
    """NVIDIA's spills, which its assembler alone knows."""
    if "cubin" not in kernel.asm:
        return 0
    return int(re.search(r"STACK:(\d+)", dumped(kernel, "-res-usage"))[1])


def races(kernel):
    ttgir = kernel.asm["ttgir"]
    from_registers = re.search(r"warp_group_dot .* : tensor<", ttgir)
    sass = dumped(kernel, "-sass") if from_registers else ""
    return hazards.overwritten_buffers(ttgir) + hazards.overwritten_registers(sass)


def describe(kernel, constants):
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    # A product that no matrix instruction fits stays in the plain layout, without a warning.
    by_element = re.search(r"tt\.dot .*-> tensor<[^>]*#blocked", kernel.asm["ttgir"])
    return {
        "kernel": kernel.name,
        "constants": constants,
        "shared_bytes": kernel.metadata.shared,
        "threads": kernel.metadata.num_warps * kernel.metadata.target.warp_size,
        "matrix_instructions": bool(re.search(r"mma[._]|v_mfma", assembly)) and not by_element,
        "spills": sum(map(int, re.findall(r"\.vgpr_spill_count: +(\d+)", assembly))),
        "waits": "griddepcontrol.wait" in assembly,
        "races": races(kernel),
        "stack_bytes": stack_bytes(kernel),
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4|cp\.async\.cg.*0x10|dwordx4", assembly)),
        "wide_stores": bool(re.search(r"st\.global\.v4|_store_dwordx4", assembly)),
    }


def described(platform):
    launcher = platform.launcher
    return list(map(describe, launcher.compiled, launcher.configurations.values()))


def main(target, name=None, *only):
    platform = absent_platform(target)
    shapes = [s for s in Shapes(2048, 512, 32768).every() if not only or str(s.tokens) in only]
    for model in [MODELS[name]] if name else MODELS.values():
        for shape in shapes:
            run_attention(model.attention(), shape, platform)
        for rows in {shape.tokens for shape in shapes}:
            for spec in model.linears().values():
                run_linear(spec, rows, platform)
        run_the_rest(model, platform)
    print(json.dumps(described(platform)))


if __name__ == "__main__":
    main(*sys.argv[1:])
