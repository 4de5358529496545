import pytest
import torch

# These need a card. Everything else here falls back on Triton's interpreter.
collect_ignore = [] if torch.cuda.is_available() else ["test_on_device.py", "test_upkeep.py"]
if collect_ignore or torch.version.hip:
    collect_ignore += ["test_native_lora.py", "test_native_quantised.py"]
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


@pytest.fixture
def launched(monkeypatch):
    from ferrule_gpu.launcher import Launcher  # Triton must not load before interpreter.py has run

    names, launch = [], Launcher.__call__

    def recording(self, kernel, *args, **constants):
        names.append(kernel.__name__)
        launch(self, kernel, *args, **constants)

    monkeypatch.setattr(Launcher, "__call__", recording)
    return names


@pytest.fixture
def poisoned(monkeypatch):
    """What no kernel has written is NaN, or an index far out of range."""
    empty = torch.Tensor.new_empty

    def new_empty(self, *shape, **options):
        made = empty(self, *shape, **options)
        return made.fill_(
            torch.nan if made.is_floating_point() else torch.iinfo(made.dtype).min // 2
        )

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
