"""As compile_for.py, for mixtures of experts.

python -m tests.gpu.compile_moe TARGET [MODEL [TOKENS ...]]
"""

import json
import re
import subprocess
import sys
import tempfile

import triton

from ferrule.worker.shapes import round_up
from ferrule_gpu.moe import GpuExperts, GpuRouter
from tests.gpu.compile_for import absent_platform, describe, meta
from tests.gpu.mixtures import MIXTURES, step_with


def loaded(kernel, spec, platform):
    built, shapes = kernel(spec, platform), spec.weight_shapes
    built.load({name: meta(*shapes[name], dtype=spec.weight_dtype(name)) for name in shapes})
    return built


def usage(kernel):
    """What only the machine code shows."""
    if "cubin" not in kernel.asm:
        return {"wide_loads": "dwordx4" in kernel.asm["amdgcn"]}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        found = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    wide = re.search(r"ld\.global\S*\.v4|cp\.async\.cg.*0x10", kernel.asm["ptx"])
    return {"registers": int(found["REG"]), "stack": int(found["STACK"]), "wide_loads": bool(wide)}


def compile_all(target, name, sizes):
    platform = absent_platform(target)
    router, experts = map(loaded, (GpuRouter, GpuExperts), MIXTURES[name], [platform] * 2)
    for tokens in sizes:
        x = meta(tokens, router.spec.width, dtype=router.spec.dtype)
        experts(*router(x, step_with(meta(1))), x)
    return zip(platform.launcher.compiled, platform.launcher.configurations.values(), strict=True)


def main(target, name=None, *only):
    sizes = list(map(int, only)) or sorted({round_up(n) for n in range(1, 8193)})
    report = [
        describe(kernel, constants) | usage(kernel)
        for model in ([name] if name else MIXTURES)
        for kernel, constants in compile_all(target, model, sizes)
    ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
