"""The core resolves beside a plugin that needs an older torch. All other wheels are empty."""

import os
import sys
import venv
import zipfile
from importlib.metadata import PathDistribution, distributions

import pytest
from packaging.requirements import Requirement

from tests.native.building import run

OLD, NEW = "2.10.0+acme", "2.99.0"


def needs(wheel):
    (info,) = (path for path in zipfile.Path(wheel).iterdir() if path.suffix == ".dist-info")
    return [Requirement(line) for line in PathDistribution(info).requires if "extra ==" not in line]


def fake_wheel(folder, name, version, *requirements):
    stem = f"{name.replace('-', '_')}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        "METADATA": "\n".join(fields + [f"Requires-Dist: {each}" for each in requirements]),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        "RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for file, text in files.items():
            archive.writestr(f"{stem}.dist-info/{file}", text)


@pytest.fixture
def install(tmp_path, wheel, monkeypatch):
    """Installs a package into a bare environment, and returns the torch that is then there."""
    for need in needs(wheel):
        fake_wheel(
            tmp_path, need.name, NEW if need.name == "torch" else next(iter(need.specifier)).version
        )
    fake_wheel(tmp_path, "torch", OLD)
    fake_wheel(tmp_path, "ferrule-acme", "1.0", "ferrule", f"torch=={OLD}")
    venv.create(tmp_path / "bare", symlinks=True)
    (site,) = tmp_path.glob("bare/lib/python*/site-packages")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)  # so that pip sees these wheels alone
    pip = sys.executable, "-m", "pip", "--isolated", "--python", tmp_path / "bare/bin/python"

    def install(package):
        run(*pip, "install", "--no-index", "-f", ".", "-f", wheel.parent, package, cwd=tmp_path)
        run(*pip, "check", cwd=tmp_path)
        return [each.version for each in distributions(name="torch", path=[str(site)])]

    return install


def test_the_core_leaves_a_vendors_torch_alone(install):
    assert install(f"torch=={OLD}") == install("ferrule") == install("ferrule-acme") == [OLD]


def test_a_plugin_can_bring_its_torch_after_the_core(install):
    assert (install("ferrule"), install("ferrule-acme")) == ([NEW], [OLD])


def test_the_core_needs_no_vendors_package(wheel):
    words = "torch", "triton", "cuda", "nvidia", "rocm", "npu"
    assert [str(n) for n in needs(wheel) if any(w in n.name for w in words)] == ["torch>=2.10"]
