"""The contract's signatures change only with API_VERSION."""

import re
import shutil

import pytest

from ferrule import backend, hooks
from tests.kit import contract


def test_the_signatures_are_those_of_this_api_version():
    advice = "move API_VERSION, then run `python -m tests.kit.contract`"
    assert contract.signatures() == contract.snapshot().read_text(), advice


@pytest.fixture
def edited(tmp_path):
    """The signatures of a copy of the contract, after a replacement in one file."""

    def edited(file, old, new):
        shutil.copytree(contract.CORE / "backend", tmp_path / "backend")
        shutil.copy(contract.CORE / "hooks.py", tmp_path)
        source = (tmp_path / file).read_text()
        assert old in source
        (tmp_path / file).write_text(source.replace(old, new))
        return contract.signatures(tmp_path)

    return edited


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("hooks.py", "rank: int", "index: int"),
        ("hooks.py", "priority: int = 100", "priority: int = 50"),
        ("backend/__init__.py", '    "Norm",\n', ""),
        ("backend/linear.py", "def matmul(", "def product("),
        ("backend/linear.py", "    bias: bool = False\n", "    bias: bool\n"),
        ("backend/recurrent.py", "    @property\n    def state_size", "    def state_size"),
        ("backend/norm.py", "x: Tensor) -> Tensor", "x: Tensor) -> None"),
        ("backend/platform.py", "self.module =", "self.library ="),
    ],
)
def test_a_change_is_not_saved_until_the_version_moves(edited, tmp_path, file, old, new):
    released, following = (contract.snapshot(version, tmp_path) for version in [(1, 0), (1, 1)])
    contract.save(released, contract.signatures())
    changed = edited(file, old, new)
    with pytest.raises(SystemExit, match="move API_VERSION"):
        contract.save(released, changed)
    contract.save(following, changed)
    assert released.read_text() == contract.signatures() != following.read_text()


@pytest.mark.parametrize(
    ("old", "new"), [("F.silu(gate) * up", "up * F.silu(gate)"), ("The product", "The result")]
)
def test_bodies_and_docstrings_are_free_to_change(edited, old, new):
    assert edited("backend/linear.py", old, new) == contract.signatures()


def test_the_reference_page_has_every_exported_name():
    page = (contract.CORE.parents[1] / "docs/contract.md").read_text()
    names = {*backend.__all__, *hooks.__all__, *re.findall(r"ferrule_\w+", contract.signatures())}
    assert names - set(re.findall(r"`@?(\w+)", page)) == set()
