import pytest
import torch

# These need a card. Everything else here falls back on Triton's interpreter.
collect_ignore = [] if torch.cuda.is_available() else ["test_on_device.py"]
if collect_ignore or torch.version.hip:
    collect_ignore.append("test_native_quantised.py")
if collect_ignore or torch.cuda.get_device_capability()[0] != 9:
    collect_ignore.append("test_hopper.py")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def frugal():
    """Several test processes may share the card."""
    yield
    torch.cuda.empty_cache()
