import subprocess
import sys
from importlib.metadata import EntryPoint, requires

import pytest
import torch

from ferrule.discovery import Plugins
from ferrule.errors import FerruleError
from ferrule_rocm import detection, ferrule_probe
from tests.rocm.machine import INTEGRATED, MI250, MI300X, MI355X, NODES, RADEON


@pytest.fixture
def both_plugins(site):
    site.points += [EntryPoint(name, f"ferrule_{name}", "ferrule") for name in ("cuda", "rocm")]


def test_architectures_come_in_the_order_of_the_nodes(machine):
    machine.add_gpus(MI250, *[MI300X] * 9, MI355X, RADEON)
    found = [gpu.architecture for gpu in detection._gpus()]
    assert found == ["gfx90a", *["gfx942"] * 9, "gfx950", "gfx1100"]
    assert ferrule_probe().devices == [str(index) for index in range(12)]


def test_a_container_has_only_the_gpus_that_it_was_given(machine):
    machine.add_gpus(MI250, in_container=False)
    machine.add_gpus(MI250, MI300X)
    (machine.root / NODES / "2/properties").unlink()  # unreadable, as under a device cgroup
    assert list(detection._gpus()) == [(0, "gfx942", "GPU-abc0000000000003")]


def test_it_says_why_there_is_no_device(machine):
    machine.add_gpus(MI300X, in_container=False)
    assert "/dev/dri" in ferrule_probe().reason
    (machine.root / "dev/kfd").unlink()
    assert (ferrule_probe().devices, ferrule_probe().reason) == ([], "there is no /dev/kfd")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ROCR": "3, 1"}, "3 1"),
        ({"HIP": "2"}, "2"),
        ({"CUDA": "1,2"}, "1 2"),
        ({"HIP": "0", "CUDA": "1"}, "0"),
        ({"HIP": "0", "CUDA": ""}, "0"),
        ({"ROCR": "2,3", "HIP": "1"}, "3"),
        ({"ROCR": "2,3", "CUDA": "0"}, "2"),
        ({"ROCR": "GPU-ABC0000000000004,0"}, "3 0"),
        ({"HIP": "1,-1,2"}, "1"),
        ({"HIP": "1,4,2"}, "1"),
        ({"ROCR": "1,1,2"}, "1"),
    ],
    ids=str,
)
def test_the_visibility_variables_choose_gpus(machine, monkeypatch, variables, expected):
    machine.add_gpus(*[MI300X] * 4)
    for vendor, value in variables.items():
        monkeypatch.setenv(f"{vendor}_VISIBLE_DEVICES", value)
    assert ferrule_probe().devices == expected.split()


@pytest.mark.parametrize("vendor", ["ROCR", "HIP", "CUDA"])
@pytest.mark.parametrize("value", ["", "-1", "2", "GPU-", "GPU-abc", "none"])
def test_a_variable_that_hides_every_gpu_is_named(machine, monkeypatch, vendor, value):
    machine.add_gpus(MI300X, MI300X)
    monkeypatch.setenv(f"{vendor}_VISIBLE_DEVICES", value)
    probe = ferrule_probe()
    assert not probe.devices
    assert probe.reason.startswith(f"{vendor}_VISIBLE_DEVICES={value!r}")


@pytest.mark.parametrize(
    ("amd", "nvidia", "build", "expected"),
    [
        ([MI300X], False, "hip", "rocm"),
        ([MI300X], False, "cuda", "rocm"),  # which then says that torch is the wrong one
        ([MI300X], True, "hip", "rocm"),
        ([MI300X], True, "cuda", "cuda"),
        ([INTEGRATED], True, "cuda", "cuda"),
        ([INTEGRATED], False, "cuda", "reference"),
        ([INTEGRATED], False, "hip", "rocm"),
        ([INTEGRATED, RADEON], False, "cuda", "rocm"),
        ([], True, "hip", "cuda"),
        ([], False, "hip", "reference"),
    ],
)
def test_one_plugin_wins_each_machine(machine, both_plugins, amd, nvidia, build, expected):
    machine.add_gpus(*amd)
    machine.install_torch(**{build: "7.1"})
    if nvidia:
        machine.write("dev/nvidia0")
    plugins = Plugins()
    assert plugins.choose().name == expected
    priorities = [plugin.probe.priority for plugin in plugins.found]
    assert len(set(priorities)) == len(priorities)


@pytest.mark.parametrize(
    ("name", "missing", "message"), [("rocm", "hip", "ROCm"), ("cuda", "cuda", "CUDA")]
)
def test_a_torch_for_the_other_vendor_is_an_error(
    machine, both_plugins, monkeypatch, name, missing, message
):
    machine.add_gpus(MI300X)
    machine.write("dev/nvidia0")
    for build in "hip", "cuda":
        monkeypatch.setattr(torch.version, build, None if build == missing else "7.1")
    with pytest.raises(FerruleError, match=f"is not built for {message}"):
        Plugins(name).start()


def test_the_probe_reads_the_real_torch_and_imports_none_of_it(machine):
    machine.add_gpus(MI300X)
    script = f"""
import pathlib, sys, ferrule_rocm
ferrule_rocm.detection.ROOT = pathlib.Path({str(machine.root)!r})
print(ferrule_rocm.ferrule_probe().devices, ferrule_rocm.torch_is_for_rocm())
print({{"torch", "triton", "ferrule_gpu"}} & sys.modules.keys())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines() == [f"['0'] {torch.version.hip is not None}", "set()"]


@pytest.mark.parametrize("package", ["ferrule-rocm", "ferrule-gpu"])
def test_installing_it_cannot_replace_torch_or_triton(package):
    assert all(requirement.startswith("ferrule") for requirement in requires(package))
