import pytest
import torch

from tests.rocm.machine import Machine

# It needs Triton's interpreter, which is off where there is a card.
collect_ignore = ["test_conformance.py"] if torch.cuda.is_available() else []


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
