import shutil

import pytest

from tests.native.building import ROOT, wheel_of


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """The core's, built from its source distribution."""
    source = tmp_path_factory.mktemp("source")
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "core", source / "core", ignore=litter)
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    return wheel_of(source)
