"""One device, and all that the core may ask of it."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from ferrule.backend.communicator import Communicator
from ferrule.backend.graphs import GraphBackend
from ferrule.backend.kernel import Kernel


class Platform:
    """The defaults go through torch's module for the device, so `Platform(name, device)` works."""

    kernels: Sequence[type[Kernel[Any]]] = ()
    """Tried in this order, before the references."""

    dtypes: Sequence[torch.dtype] = (torch.float32, torch.bfloat16, torch.float16)
    """`dtype="auto"` is the checkpoint's if that is here, or else the first.

    A user may also ask for float32, but for no other that is missing.
    """

    notes: Sequence[str] = ()
    """What `ferrule doctor` should say of this device, such as what would make it faster."""

    max_num_seqs = 128
    max_num_batched_tokens = 2048
    max_cache_bytes: int | None = None
    """Like the two above, a default that the user can override."""

    pin_memory = False
    """Whether uploads go through page-locked memory, so that they do not wait for the device."""

    collective_backend = "gloo"
    communicator: type[Communicator] = Communicator

    def __init__(self, name: str, device: torch.device | str) -> None:
        self.name = name
        self.device = torch.device(device)
        self.module = torch.get_device_module(self.device)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes. A device that reports none of its own has the host's."""
        if hasattr(self.module, "mem_get_info"):
            self.release_memory()
            free, total = self.module.mem_get_info(self.device)
            return free, total
        host = psutil.virtual_memory()
        total = min(host.total, _container_bytes() or host.total)
        return min(host.available, total - psutil.Process().memory_info().rss), total

    def release_memory(self) -> None:
        """Gives back what the allocator holds but no tensor uses."""
        if hasattr(self.module, "empty_cache"):
            self.module.empty_cache()

    def vacate(self, tensor: Tensor) -> Callable[[Tensor | None], object]:
        """Frees a weight's memory. The result gives it new memory, and any data from the host."""
        storage = tensor.untyped_storage()
        size = storage.nbytes()  # zero, if it is shared with a weight that went before
        storage.resize_(0)

        def refill(data: Tensor | None) -> None:
            if size > storage.nbytes():
                storage.resize_(size)
            if data is not None:
                tensor.copy_(data)

        return refill

    def graph_backend(self) -> GraphBackend | None:
        """A new backend for one engine's graphs, or None to run every step eagerly."""
        return None

    def compiling(self) -> contextlib.AbstractContextManager[None] | None:
        """A context in which kernels compile and do not run, or None if none needs compiling.

        At start-up the core passes a step of each size that has graphs through it.
        """
        return None


def _container_bytes() -> int | None:
    """The limit of this process's control group, if it has one."""
    try:
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return None
