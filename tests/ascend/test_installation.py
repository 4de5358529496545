"""With torch_npu installed and no CANN: the probe, the errors, and that nothing else is harmed."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import ferrule_ascend
from ferrule import LLM, FerruleError
from ferrule_ascend import installation


@pytest.fixture
def dev(tmp_path, monkeypatch):
    """The /dev of a host that has the driver, and so far no NPU."""
    monkeypatch.setattr(ferrule_ascend, "ROOT", tmp_path)
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("FERRULE_PLATFORM", raising=False)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/davinci_manager").touch()
    return tmp_path / "dev"


@pytest.fixture
def host(dev):
    """Two NPUs, numbered as a container may see them."""
    for name in "davinci4", "davinci11":
        (dev / name).touch()
    return dev.parent


def python(program, *arguments):
    """In a process that has inherited no favour from this one."""
    variables = {k: v for k, v in os.environ.items() if k != "TORCH_DEVICE_BACKEND_AUTOLOAD"}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def on_host(host, program, *arguments):
    root = f"import ferrule_ascend, pathlib; ferrule_ascend.ROOT = pathlib.Path({str(host)!r})"
    return python(f"{root}; {program}", *arguments)


def test_the_driver_alone_is_no_device(dev):
    probe = ferrule_ascend.ferrule_probe()
    assert (probe.devices, probe.reason) == ([], "there is no /dev/davinci0 or the like")


@pytest.mark.parametrize(
    ("visible", "devices"),
    [(None, ["0", "1"]), ("1", ["1"]), ("0,2,1", ["0"]), ("", []), ("-1", []), ("4", [])],
)
def test_visibility(host, monkeypatch, visible, devices):
    if visible is not None:
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    probe = ferrule_ascend.ferrule_probe()
    assert probe.devices == devices
    assert devices or f"ASCEND_RT_VISIBLE_DEVICES={visible!r}" in probe.reason


def test_the_probe_imports_no_torch(host):
    loaded = "[name for name, module in sys.modules.items() if module and 'torch' in name]"
    probe = "ferrule_ascend.ferrule_probe().devices"
    result = on_host(host, f"import sys; print({probe}, {loaded})")
    assert result.stdout == "['0', '1'] ['torch_npu_guard']\n", result.stderr


def test_the_doctor_explains_a_missing_cann(host):
    result = on_host(host, "import ferrule.cli; ferrule.cli.main()", "doctor", "--json")
    report = json.loads(result.stdout)
    assert result.returncode == 1
    assert [plugin["name"] for plugin in report["plugins"] if plugin["chosen"]] == ["ascend"]
    assert "CANN is missing or not set up (libascendcl.so" in report["error"]
    assert "set_env.sh" in report["error"]


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("torch.__version__", "2.10.0+cpu", r"but this is 2.10.0\+cpu: install the CPU build"),
        ("torch.version.cuda", "13.0", "needs a CPU build of torch"),
        ("torch.version.hip", "7.1", "needs a CPU build of torch"),
    ],
)
def test_the_wrong_torch_is_an_error(host, tiny, monkeypatch, attribute, value, cause):
    monkeypatch.setattr(attribute, value)
    with pytest.raises(FerruleError, match=f"'ascend' found a device but .*{cause}"):
        LLM(tiny)


@pytest.mark.parametrize("suffix", ["", ".post4", "rc1", "+git1a2b"])
def test_any_build_of_a_release_of_torch_npu_matches(monkeypatch, suffix):
    release = torch.__version__.partition("+")[0]
    monkeypatch.setattr(metadata, "version", lambda name: release + suffix)
    installation.require_matching_torch()


def test_a_missing_torch_npu_is_an_error(host, tiny, monkeypatch):
    def version(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(FerruleError, match="torch_npu is not installed"):
        LLM(tiny)


def test_without_cann_the_cpu_can_still_be_asked_for(host, tiny):
    llm = LLM(tiny, platform="reference")
    assert llm.generate("the cat", use_tqdm=False)[0].outputs[0].token_ids


def test_torch_and_transformers_work_beside_torch_npu():
    assert metadata.version("torch_npu")
    result = python("import torch; from transformers import LlamaForCausalLM")
    assert result.returncode == 0, result.stderr
