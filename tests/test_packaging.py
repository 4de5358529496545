"""Installs ferrule as its users do, away from the checkout."""

import json
import re
import runpy
import shutil
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest

from ci import toolchains
from tests.native.building import ROOT, copy_of_source, run, wheel_of
from tests.rocm.machine import MI300X, Machine
from tests.support import SMOL

PLUGINS = sorted(path.parent.relative_to(ROOT) for path in ROOT.glob("plugins/*/pyproject.toml"))
ABSENT = {"ascend": "ASCEND_RT|/dev/davinci", "cuda": "CUDA_|/dev/nvidia", "rocm": "HIP_|/dev/kfd"}


class Environment:
    """A virtual environment with links to all that this one has, except ferrule and its plugins."""

    def __init__(self, folder, without="ferrule"):
        venv.create(folder, symlinks=True)
        self.folder = folder
        (self.site,) = folder.glob("lib/python*/site-packages")
        unwanted = (each for each in metadata.distributions() if re.match(without, each.name))
        left_out = {file.parts[0] for package in unwanted for file in package.files}
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if entry.name not in left_out:
                (self.site / entry.name).symlink_to(entry)

    def run(self, program, *arguments, **variables):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, **variables)

    def install(self, *packages, **variables):
        pip = "python", "-m", "pip", "install", "--no-index", "--no-build-isolation"
        self.run(*pip, *packages, **variables)

    def home_of(self, module):
        return Path(self.run("python", "-c", f"import {module} as m; print(m.__file__, end='')"))

    def answer(self, model, prompt):
        flags = "--temperature", "0", "--max-tokens", "8"
        return self.run("ferrule", "chat", model, "--prompt", prompt, *flags)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture
def source(tmp_path):
    return copy_of_source(tmp_path)


@pytest.fixture
def compilers():
    architectures = {"TORCH_CUDA_ARCH_LIST": "8.0", "PYTORCH_ROCM_ARCH": "gfx942"}
    return toolchains.cuda() | toolchains.hip() | architectures


def check_plugins_are_whole_and_stand_aside(environment):
    for package in (marker.parent for marker in ROOT.glob("plugins/*/*/py.typed")):
        assert python_files(environment.site / package.name) == python_files(package)
    for module in "ferrule", "ferrule_cuda._native", "ferrule_rocm._native":
        assert environment.home_of(module).is_relative_to(environment.site)
    report = json.loads(environment.run("ferrule", "doctor", "--json"))
    verdicts = {plugin["name"]: plugin["verdict"] for plugin in report["plugins"]}
    for name, cause in ABSENT.items():
        assert re.match(rf"found no device .*({cause})", verdicts[name])
    assert report["platform"]["device"] == "cpu"
    assert "Paris" in environment.answer(SMOL, "What is the capital of France?")


def python_files(package):
    return {path.relative_to(package) for path in package.rglob("*.py")}


def test_the_wheel_answers_a_prompt(tmp_path, source):
    environment = Environment(tmp_path / "environment", without="ferrule|torch.npu")
    environment.install(wheel_of(source))
    assert environment.home_of("ferrule").is_relative_to(environment.site)
    assert python_files(environment.site / "ferrule") == python_files(source / "core/ferrule")
    assert (environment.site / "ferrule/py.typed").exists()
    assert "Paris" in environment.answer(SMOL, "What is the capital of France?")


@pytest.mark.long
def test_all_the_plugins_install_from_their_sdists(environment, source, compilers):
    environment.install(*(wheel_of(source / folder, **compilers) for folder in [".", *PLUGINS]))
    check_plugins_are_whole_and_stand_aside(environment)


@pytest.mark.long
def test_all_the_plugins_install_from_git(environment, source, compilers):
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com"
    shutil.copy(ROOT / ".gitignore", source)
    for step in "init", "add .", "commit --no-gpg-sign --message=Test":
        run(*git, *step.split(), cwd=source)
    url = f"git+{source.as_uri()}"
    environment.install(url, *(f"{url}#subdirectory={folder}" for folder in PLUGINS), **compilers)
    check_plugins_are_whole_and_stand_aside(environment)


@pytest.mark.long
def test_an_editable_plugin_has_its_native_module(environment, source, compilers):
    folders = ".", "plugins/gpu", "plugins/cuda"
    environment.install(*(f"--editable={source / folder}" for folder in folders), **compilers)
    assert environment.home_of("ferrule_cuda").is_relative_to(source)
    assert environment.home_of("ferrule_cuda._native").suffix == ".so"


@pytest.mark.parametrize("vendor", ["cuda", "rocm", None])
def test_make_run_adds_the_plugins_for_the_hardware(monkeypatch, tmp_path, capsys, vendor):
    machine = Machine(monkeypatch, tmp_path)
    if vendor == "cuda":
        machine.write("dev/nvidia0")
    elif vendor == "rocm":
        machine.add_gpus(MI300X)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(ROOT)
    runpy.run_path("ci/hardware.py", run_name="__main__")
    expected = ["plugins/gpu", f"plugins/{vendor}"] if vendor else []
    assert capsys.readouterr().out.split() == expected
