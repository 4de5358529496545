import pytest
import torch

# It needs a card. Everything else here falls back on Triton's interpreter.
collect_ignore = [] if torch.cuda.is_available() else ["test_on_device.py"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def frugal():
    """Several test processes may share the card."""
    yield
    torch.cuda.empty_cache()
