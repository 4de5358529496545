import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.compile_for import TARGETS

QUICK = [
    ("sm_80", "smollm2-135m", "1", "8"),
    ("sm_90", "qwen3-0.6b", "1", "8", "16", "2048"),
    ("sm_100", "llama-3.2-1b", "64"),
    ("gfx90a", "mistral-7b", "32"),
    ("gfx942", "qwen3-0.6b", "1", "8"),
    ("gfx950", "qwen2.5-1.5b", "2", "2048"),
]
EVERY = [pytest.param((target,), marks=pytest.mark.long) for target in TARGETS]
DENSE = {"few_rows", "decode", "prefill"}
PRODUCTS = DENSE | {
    "score",
    "grouped",
    "many_rows",
    "scan",
    "project",
    "attend_latents",
    "expand",
    "attend_expanded",
    "project_down",
    "project_up",
}


def for_each(*quick):
    return pytest.mark.parametrize("arguments", [*quick, *EVERY], ids=" ".join)


def within_limits(program, arguments):
    """Returns the program's report, and the names of its kernels."""
    done = subprocess.run(
        [sys.executable, "-m", f"tests.gpu.{program}", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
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
        assert not kernel["races"], kernel
    return report, {kernel["kernel"] for kernel in report}


@for_each(*QUICK)
def test_what_the_rules_pick_compiles_within_the_limits_of_the_target(arguments):
    assert within_limits("compile_for", arguments)[1] > DENSE


@for_each(("sm_90", "gpt-oss-window", "1"), ("sm_86", "gpt-oss-window-fp8", "1"))
def test_so_do_layers_with_other_features(arguments):
    assert within_limits("compile_layers", arguments)[1] > {"decode", "prefill", "norm_spans"}


@for_each(("sm_90", "qwen3-30b-a3b", "1", "8", "2048"), ("gfx942", "gpt-oss-20b", "1", "64"))
def test_so_do_mixtures(arguments):
    report, names = within_limits("compile_moe", arguments)
    assert names > {"score", "grouped", "one_up", "one_down", "sort"}
    for kernel in report:
        assert kernel["wide_loads"] or kernel["kernel"] in {"choose", "sort"}, kernel
        assert kernel["stack_bytes"] <= 8, kernel  # ptxas may trade two words for occupancy


@for_each(("sm_90", "int4-experts", "1", "16"), ("gfx942", "fp8-experts", "1"))
def test_so_do_quantised_products(arguments):
    report, names = within_limits("compile_quantised", arguments)
    assert "grouped" in names
    for kernel in report:
        assert kernel["wide_loads"] or kernel["kernel"] in {"many_rows", "sort"}, kernel
        # The largest tile, when it is split, keeps some addresses on the stack around its loop.
        split = kernel["constants"].get("SPLITS", 1) > 1 and kernel["constants"]["BM"] == 128
        assert kernel["stack_bytes"] <= (64 if split else 8), kernel


@for_each(("sm_90", "llama-3.1-8b", "8", "16", "64"))
def test_so_does_lora(arguments):
    report, names = within_limits("compile_lora", arguments)
    assert names == {"project_down", "project_up"}
    for kernel in report:
        assert kernel["wide_loads"], kernel
        assert kernel["stack_bytes"] <= 8, kernel


@for_each(("sm_90", "deepseek-v2-lite"))
def test_so_does_latent_attention(arguments):
    report, names = within_limits("compile_latent", arguments)
    assert names == {
        "write_latents",
        "project",
        "attend_latents",
        "merge",
        "expand",
        "attend_expanded",
    }
    for kernel in report:
        # The wide absorbed tile spills a little on NVIDIA's cards, between one item and the next.
        wide = kernel["kernel"] == "attend_latents" and kernel["constants"]["BM"] == 64
        assert kernel["stack_bytes"] <= (512 if wide else 0), kernel


@for_each(("sm_90", "qwen3-next"))
def test_so_do_recurrent_layers(arguments):
    report, names = within_limits("compile_recurrent", arguments)
    assert names == {"prepare_keys", "prepare_heads", "scan", "advance", "finish_heads"}
    for kernel in report:
        assert kernel["wide_stores"], kernel
        # The scan has every register that a thread can, and keeps some addresses on the stack.
        assert kernel["stack_bytes"] <= (512 if kernel["kernel"] == "scan" else 16), kernel
