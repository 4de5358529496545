"""csrc/gpu goes from each plugin's sdist into its wheel, if there is a compiler for it."""

import itertools
import json
import re
import sys
import zipfile
from typing import NamedTuple

import pytest

from ci import toolchains
from ferrule_cuda import linear_tiles, quantised_tiles
from ferrule_gpu import native
from tests.gpu.compile_for import TARGETS
from tests.gpu.models import MODELS
from tests.native.building import copy_of_source, run, wheel_of

NO_DEVICE = re.compile("driver version is insufficient|no (CUDA|ROCm)-capable device")
CALLER = """
import json, sys, _native
for name, *arguments in json.loads(sys.argv[1]):
    try:
        getattr(_native, name)(*arguments)
    except RuntimeError as error:
        print(error)
"""


class Build(NamedTuple):
    plugin: str
    variables: dict[str, str]
    targets: set[str]
    """Those that it must hold code for."""


BUILDS = {
    "nvcc": Build("cuda", {"TORCH_CUDA_ARCH_LIST": "9.0"}, {"sm_90a"}),
    "hip": Build("rocm", {"PYTORCH_ROCM_ARCH": ""}, {"gfx90a", "gfx942", "gfx950"}),
    "nvcc for all": Build(
        "cuda", {"TORCH_CUDA_ARCH_LIST": ""}, {"sm_80", "sm_90a", "sm_100", "sm_120"}
    ),
}


def unpacked(plugin, folder, **variables):
    wheel = wheel_of(copy_of_source(folder) / "plugins" / plugin, **variables)
    zipfile.ZipFile(wheel).extractall(folder / "wheel")
    return folder / "wheel" / f"ferrule_{plugin}"


@pytest.fixture(
    scope="module", params=["nvcc", "hip", pytest.param("nvcc for all", marks=pytest.mark.long)]
)
def build(request):
    return BUILDS[request.param]


@pytest.fixture(scope="module")
def module(build, tmp_path_factory):
    toolchain = toolchains.cuda() if build.plugin == "cuda" else toolchains.hip()
    package = unpacked(
        build.plugin, tmp_path_factory.mktemp("wheel"), **toolchain | build.variables
    )
    (module,) = package.glob("_native.*")
    return module


def errors(module, calls):
    """Of each call in turn, in a process that has neither torch nor a device."""
    arguments = "-S", "-c", CALLER, json.dumps(calls)
    lines = run(sys.executable, *arguments, cwd=module.parent).splitlines()
    assert len(lines) == len(calls)
    return lines


def test_it_holds_code_for_the_architectures(build, module):
    found = re.findall(rb"(?:-arch |amdhsa--)((?:sm_|gfx)\w+)", module.read_bytes())
    assert {name.decode() for name in found} >= build.targets


def test_it_needs_neither_torch_nor_a_cuda_library(module):
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "--dynamic", module, cwd=module.parent))
    assert "libc.so.6" in needed
    assert not [name for name in needed if re.search("cuda|torch|c10", name)]


def test_it_imports_without_a_driver_and_says_that_there_is_no_device(module):
    (error,) = errors(module, [["architecture"]])
    assert NO_DEVICE.search(error)


def test_it_has_a_linear_kernel_for_every_tile_that_the_rules_pick(build, module):
    """A tile that it lacks, or that does not fit, is refused before a device is looked for."""
    lanes = 32 if build.plugin == "cuda" else 64
    specs = (spec for model in MODELS.values() for spec in model.linears().values())
    shapes = {spec.weight_shapes["weight"] for spec in specs} | {(16, 128), (48, 192)}
    calls = {
        ("linear", 0, 0, 0, 0, rows, n, k, False, False, False, 0.0, *tile, True, False, 0)
        for target in TARGETS.values()
        for n, k in shapes
        for rows in (1, 2, 4, 8, 16)
        if target.warp_size == lanes and (tile := native.choose(target, rows, n, k))
    }
    assert calls
    for call, error in zip(calls, errors(module, list(calls)), strict=True):
        assert NO_DEVICE.search(error), call


def test_it_has_a_matmul_kernel_for_every_tile_that_the_rules_pick(build, module):
    specs = (spec for model in MODELS.values() for spec in model.linears().values())
    shapes = {spec.weight_shapes["weight"] for spec in specs} | {(32, 128), (96, 192)}
    problems = {
        tile: (rows, n, k, False, False, False, 0.0)
        for n, k in shapes
        for rows in (*range(17, 600, 9), 2048, 8192)
        if build.plugin == "cuda"
        and (tile := linear_tiles.choose(TARGETS["sm_90"], rows, n, k, True))
    }
    calls = [
        ("matmul", 0, 0, 0, 0, *problem, *tile, 1, True, False, 0)
        for tile, problem in problems.items()
    ]
    for call, error in zip(calls, errors(module, calls), strict=True):
        assert NO_DEVICE.search(error), call


@pytest.mark.parametrize("codes", ["fp8", "int8", "int4"])
def test_it_has_a_quantised_kernel_for_every_tile_that_the_rules_pick(build, module, codes):
    specs = (spec for model in MODELS.values() for spec in model.linears().values())
    shapes = {spec.matrices["weight"] for spec in specs} | {(32, 256), (96, 384), (2**15, 256)}
    calls, pointers, ending = {}, [0] * 6, (True, False, 0)
    for n, k in shapes if build.plugin == "cuda" else ():
        if k % quantised_tiles.STEP:
            continue
        for target, rows in itertools.product(TARGETS.values(), (1, 8, 9, 16)):
            tile = quantised_tiles.few_rows(target, codes, rows, n, k)
            problem = codes, 128, False, rows, n, k, False, False, 0.0
            calls[tile, rows, n, k] = "quantised_linear", *pointers, *problem, *tile, *ending
        for rows in (*range(17, 600, 23), 2048, 8192) if codes != "int4" else ():
            tile = quantised_tiles.many_rows(TARGETS["sm_90"], rows, n, k)
            problem = codes, rows, n, k, False, False
            calls[tile] = "quantised_matmul", *pointers, *problem, *tile, 1, *ending
    for call, error in zip(calls.values(), errors(module, list(calls.values())), strict=True):
        assert NO_DEVICE.search(error), call


@pytest.mark.parametrize(
    ("plugin", "variables"),
    [
        ("cuda", {"CUDACXX": "/no/nvcc"}),
        ("rocm", {"HIPCXX": "/no/clang++"}),
        ("cuda", {"CXX": "/no/c++"}),
        ("rocm", {"CXX": "/no/c++"}),
    ],
    ids=str,
)
def test_without_a_compiler_the_wheel_has_the_rest(plugin, variables, tmp_path):
    package = unpacked(plugin, tmp_path, **variables)
    assert (package / "device.py").exists()
    assert not list(package.glob("_native*"))
