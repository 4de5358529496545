import json
import os
import subprocess
import sys

import pytest

from tests.gpu.compile_for import TARGETS

QUICK = [
    ("sm_80", "smollm2-135m", "1", "8"),
    ("sm_90", "qwen3-0.6b", "1", "8", "2048"),
    ("sm_100", "llama-3.2-1b", "64"),
    ("gfx90a", "mistral-7b", "32"),
    ("gfx942", "qwen3-0.6b", "1", "8"),
    ("gfx950", "qwen2.5-1.5b", "2", "2048"),
]
EVERY = [pytest.param((target,), marks=pytest.mark.long) for target in TARGETS]
PRODUCTS = {"few_rows", "decode", "prefill"}


def compiled_within_limits(program, arguments, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-m", f"tests.gpu.{program}", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report, target = json.loads(done.stdout), TARGETS[arguments[0]]
    for kernel in report:
        assert kernel["shared_bytes"] <= target.shared_bytes, kernel
        assert kernel["threads"] <= 1024, kernel
        assert kernel["matrix_instructions"] or kernel["kernel"] not in PRODUCTS, kernel
        assert kernel["waits"] == target.dependent_launch, kernel
        assert not kernel["spills"], kernel
    return {kernel["kernel"] for kernel in report}


@pytest.mark.parametrize("arguments", QUICK + EVERY, ids=" ".join)
def test_what_the_rules_pick_compiles_within_the_limits_of_the_target(arguments, pytestconfig):
    assert compiled_within_limits("compile_for", arguments, pytestconfig) > PRODUCTS


@pytest.mark.parametrize("arguments", [("sm_90", "gpt-oss-window", "1"), *EVERY], ids=" ".join)
def test_single_layers_with_other_features_compile_likewise(arguments, pytestconfig):
    kernels = compiled_within_limits("compile_layers", arguments, pytestconfig)
    assert kernels > {"decode", "prefill", "norm_spans"}
