"""The real torch_npu wheel over the rig. Each chip needs a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ci.ascend_rig.machine import CHIPS, environment
from tests.support import SMOL

ON_RIG = Path(__file__).with_name("on_rig")
NATIVE = {
    "A2": {
        *("AscendLinear", "AscendAttention", "WindowAttention", "AscendLatent"),
        *("AscendRouter", "AscendExperts", "AscendSampler", "UpdatedGraphs"),
        *("W8A8Linear", "W8A8Experts", "WeightOnlyLinear", "WeightOnlyExperts"),
        *("Int8Attention", "AscendLora"),
    },
    "310P": {"Linear310P", "WeightOnly310P", "Attention310P", "Experts310P", "DecodeGraphs"},
}
NATIVE["A3"] = NATIVE["A2"]


def run(chip, module, *arguments, status=0, **variables):
    inherited = environment(chip)
    for name in "FERRULE_PLATFORM", "ASCEND_RT_VISIBLE_DEVICES", "PYTEST_ADDOPTS":
        inherited.pop(name, None)
    command = [sys.executable, "-m", module, *arguments]
    result = subprocess.run(command, env=inherited | variables, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def doctor(chip, **options):
    return json.loads(run(chip, "ferrule", "doctor", "--json", **options).stdout)


@pytest.mark.parametrize(
    ("chip", "files"),
    [
        ("A2", "every_chip a2_and_a3 experts_and_latents quantised engines"),
        ("A3", "every_chip a2_and_a3"),
        pytest.param("A3", "experts_and_latents quantised engines", marks=pytest.mark.long),
        ("310P", "every_chip only_310p"),
    ],
)
def test_the_tests_in_on_rig_pass(chip, files, tmp_path):
    options = "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"
    run(chip, "pytest", *options, *(ON_RIG / f"{name}.py" for name in files.split()))


@pytest.mark.parametrize("chip", CHIPS)
def test_the_conformance_suite_passes(chip):
    result = run(chip, "ferrule", "plugin", "check", "ascend", "--json", "--no-timing")
    report = json.loads(result.stdout)
    assert (report["platform"], report["failure"]) == ("ascend", None)
    passed = {r["kernel"].split(".")[-1] for r in report["results"] if r["status"] == "passed"}
    assert passed >= NATIVE[chip] | {"AscendNorm", "HcclCommunicator"}


@pytest.mark.parametrize(
    "chip", ["A2", *(pytest.param(chip, marks=pytest.mark.long) for chip in ("A3", "310P"))]
)
def test_a_real_model_answers_with_no_option_given(chip):
    prompt = "--prompt", "What is the capital of France?", "--temperature", "0"
    result = run(chip, "ferrule", "chat", SMOL, *prompt, "--max-tokens", "8")
    assert "Paris" in result.stdout
    assert f"{SMOL} on ascend" in result.stderr
    assert "eagerly" not in result.stderr


@pytest.mark.long
@pytest.mark.parametrize("chip", ["A2", "310P"])
def test_each_kernel_follows_its_reference_through_a_real_model(chip):
    result = run(chip, "ferrule", "plugin", "check", "--model", SMOL, "--json")
    report = json.loads(result.stdout)
    assert (report["platform"], report["failure"]) == ("ascend", None)


def test_the_doctor_names_the_chip_and_what_rules_out_graphs():
    notes = doctor("A3", TASK_QUEUE_ENABLE="2")["platform"]["notes"]
    assert notes[0] == "Ascend910_9391, served as A3"
    assert "TASK_QUEUE_ENABLE=2 rules out graphs" in notes[1]


def test_another_chip_is_refused_by_name():
    error = doctor("A2", status=1, ASCEND_RIG_SOC="Ascend310B1")["error"]
    assert "Ascend310B1 is not an Atlas A2" in error
