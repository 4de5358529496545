"""A vendor's first day, from the installed wheel and away from the checkout."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ferrule.cli import app
from tests.kit.test_no_patches import offences
from tests.native.building import ROOT, run
from tests.support import SMOL
from tests.test_packaging import Environment


@pytest.fixture
def environment(tmp_path, wheel, monkeypatch):
    monkeypatch.delenv("FERRULE_PLATFORM", raising=False)
    environment = Environment(tmp_path / "environment")
    for link in environment.site.glob("torch_npu*"):  # it came with a plugin that is left out
        link.unlink()
    environment.install(wheel)
    return environment


@pytest.fixture
def new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: CliRunner().invoke(app, ["plugin", "new", "--", name])


def test_a_new_plugin_installs_is_chosen_passes_and_answers(environment):
    environment.run("ferrule", "plugin", "new", "acme")
    environment.install("./ferrule-acme")
    report = json.loads(environment.run("ferrule", "plugin", "check", "--json"))
    assert (report["platform"], report["failure"]) == ("acme", None)
    statuses = {result["kernel"]: result["status"] for result in report["results"]}
    assert "ferrule_acme.norm.AcmeNorm" in statuses
    assert set(statuses.values()) == {"passed"}
    question = "--prompt", "What is the capital of France?", "--temperature", "0"
    assert "Paris" in environment.run("ferrule", "chat", SMOL, *question, "--max-tokens", "8")


@pytest.mark.parametrize("name", ["acme", "big_chip2"])
def test_a_new_plugin_is_tidy(new, name):
    assert new(name).exit_code == 0
    (folder,) = Path().iterdir()
    assert folder.name == f"ferrule-{name}".replace("_", "-")
    assert (folder / f"ferrule_{name}/__init__.py").exists()
    assert f"ferrule plugin check {name}" in (folder / "README.md").read_text()
    assert [found for path in folder.rglob("*.py") for found in offences(path.read_text())] == []
    for command in "check", "format --check --line-length 100":
        run(sys.executable, "-m", "ruff", *command.split(), "--isolated", cwd=folder)


@pytest.mark.parametrize(
    "name", ["", "Acme", "a-b", "9", "a b", "../up", "/tmp/x", "a_", "é", "a\n", "a" * 33, "-x"]
)
def test_a_bad_name_is_refused_and_nothing_is_written(new, tmp_path, name):
    result = new(name)
    assert result.exit_code == 1
    assert "cannot name a plugin: use" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_the_cores_own_name_is_refused(new):
    assert "ferrule's own platform" in new("reference").stderr


@pytest.mark.parametrize("kind", ["folder", "file", "dangling link"])
def test_nothing_is_overwritten(new, tmp_path, kind):
    place = tmp_path / "ferrule-acme"
    if kind == "folder":
        place.mkdir()
    mine = place / "README.md" if kind == "folder" else place
    mine.symlink_to("gone") if kind == "dangling link" else mine.write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    result = new("acme")
    assert result.exit_code == 1
    assert "ferrule-acme exists already" in result.stderr
    assert sorted(tmp_path.rglob("*")) == before
    assert kind == "dangling link" or mine.read_text() == "mine"


def test_the_tutorial_works_as_written(environment):
    """A Python block is the file that its first line names, and a shell block is run."""
    script = ["set -e", *(f'{tool}() {{ python -m {tool} "$@"; }}' for tool in ("pip", "pytest"))]
    page = (ROOT / "docs/plugins.md").read_text()
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```$", page, re.M | re.S):
        if language == "python":
            name, source = re.fullmatch(r"# (\S+\.py)\n(.*)", code, re.S).groups()
            code = f"cat > {name} <<'EOF'\n{source}EOF"
        script.append(code)
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # pip reads 0 as "no isolation"
    path = os.pathsep.join([str(environment.folder / "bin"), os.defpath])
    done = subprocess.run(
        ["bash", "-c", "\n".join(script)],
        cwd=environment.folder,
        env=os.environ | offline | {"PATH": path, "PYTHONPATH": "", "COLUMNS": "120"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for kernel in "AcmeSwiglu", "AcmeAttention", "AcmeGraphs":
        assert re.search(rf"^\w+ +{kernel} .* passed$", done.stdout, re.M), done.stdout
    assert re.search(r"^gate_up +AcmeSwiglu .* passed$", done.stdout, re.M)
    assert re.search(r"^\d+ passed in", done.stdout, re.M)
