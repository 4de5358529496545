import json
import os
import subprocess
import sys

import pytest

from tests.gpu.compile_for import TARGETS

QUICK = [("sm_90", "qwen3-30b-a3b", "1", "8", "2048"), ("gfx942", "gpt-oss-20b", "1", "64")]
EVERY = [pytest.param((target,), marks=pytest.mark.long) for target in TARGETS]


@pytest.mark.parametrize("arguments", QUICK + EVERY, ids=" ".join)
def test_what_the_rules_pick_compiles_within_the_limits_of_the_target(arguments, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compile_moe", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report, target = json.loads(done.stdout), TARGETS[arguments[0]]
    products = {"score", "grouped"}
    assert {kernel["kernel"] for kernel in report} > products | {"one_up", "one_down", "sort"}
    for kernel in report:
        assert kernel["shared_bytes"] <= target.shared_bytes, kernel
        assert kernel["threads"] <= 1024, kernel
        assert kernel["matrix_instructions"] or kernel["kernel"] not in products, kernel
        assert kernel["wide_loads"] or kernel["kernel"] in {"choose", "sort"}, kernel
        assert kernel["waits"] == target.dependent_launch, kernel
        assert not kernel["spills"], kernel
        assert kernel.get("stack", 0) <= 8, kernel  # ptxas may trade two words for occupancy
