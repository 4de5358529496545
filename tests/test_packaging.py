"""Installs ferrule as its users do, away from the checkout."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import SMOL

ROOT = Path(__file__).parents[1]
PLUGINS = sorted(path.parent.relative_to(ROOT) for path in ROOT.glob("plugins/*/pyproject.toml"))


def run(*command, cwd):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    """A virtual environment with links to all that this one has, except ferrule and its plugins."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        (self.site,) = folder.glob("lib/python*/site-packages")
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "ferrule" not in entry.name:
                (self.site / entry.name).symlink_to(entry)

    def run(self, program, *arguments):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder)

    def install(self, *packages):
        self.run("python", "-m", "pip", "install", "--no-index", "--no-build-isolation", *packages)
        home = self.run("python", "-c", "import ferrule; print(ferrule.__file__, end='')")
        assert Path(home).is_relative_to(self.site)

    def answer(self, model, prompt):
        flags = "--platform", "reference", "--temperature", "0", "--max-tokens", "8"
        return self.run("ferrule", "chat", model, "--prompt", prompt, *flags)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture
def source(tmp_path):
    """A copy, since a build leaves files in its source tree."""
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "*venv*")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=litter)


def wheel_of(project):
    """`build` makes the sdist, and the wheel from that."""
    run(sys.executable, "-m", "build", "--no-isolation", cwd=project)
    (wheel,) = project.glob("dist/*.whl")
    return wheel


def check_plugins_are_whole(environment):
    for package in (marker.parent for marker in ROOT.glob("plugins/*/*/py.typed")):
        assert python_files(environment.site / package.name) == python_files(package)
    report = json.loads(environment.run("ferrule", "doctor", "--json", "--platform", "reference"))
    probed = {plugin["name"] for plugin in report["plugins"] if plugin["priority"] is not None}
    assert probed >= {"cuda", "reference"}


def python_files(package):
    return {path.relative_to(package) for path in package.rglob("*.py")}


def test_the_wheel_answers_a_prompt(environment, source):
    environment.install(wheel_of(source))
    assert python_files(environment.site / "ferrule") == python_files(source / "core/ferrule")
    assert (environment.site / "ferrule/py.typed").exists()
    assert "Paris" in environment.answer(SMOL, "What is the capital of France?")


@pytest.mark.long
def test_the_plugins_wheels_are_found(environment, source):
    environment.install(*(wheel_of(source / folder) for folder in [".", *PLUGINS]))
    check_plugins_are_whole(environment)


@pytest.mark.long
def test_an_install_from_git_answers_a_prompt(environment, source):
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.com"
    shutil.copy(ROOT / ".gitignore", source)
    for step in "init", "add .", "commit --no-gpg-sign --message=Test":
        run(*git, *step.split(), cwd=source)
    url = f"git+{source.as_uri()}"
    environment.install(url, *(f"{url}#subdirectory={folder}" for folder in PLUGINS))
    check_plugins_are_whole(environment)
    assert "Paris" in environment.answer(SMOL, "What is the capital of France?")


@pytest.mark.parametrize(
    ("device", "expected"), [("nvidia0", "plugins/gpu plugins/cuda"), ("x", "")]
)
def test_make_run_adds_the_plugins_for_the_hardware(
    monkeypatch, tmp_path, capsys, device, expected
):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / device).touch()
    monkeypatch.setattr("ferrule_cuda.ROOT", tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.chdir(ROOT)
    runpy.run_path("ci/hardware.py", run_name="__main__")
    assert capsys.readouterr().out.strip() == expected
