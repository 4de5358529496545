"""Keeps some weights in the host's memory, and fetches each operation's while others run."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ferrule.backend import MatrixSpec, Platform
from ferrule.models.operation import Operation
from ferrule.models.weights import weight_bytes

_ALIGNMENT = 512


def spread(operations: Iterable[Operation], num_bytes: float) -> list[Operation]:
    """Enough to make up so many bytes, evenly spaced, so that there is work to hide each fetch."""
    movable = [x for x in operations if isinstance(x.spec, MatrixSpec) and x.layer is not None]
    sizes = [weight_bytes(each.spec) for each in movable]
    chosen, owed, share = [], 0.0, num_bytes / sum(sizes)
    for operation, size in zip(movable, sizes, strict=True):
        if (owed := owed + share * size) > 0:
            chosen.append(operation)
            owed -= size
    return chosen


class Offload:
    """The operations take turns in two buffers on the device, of which their weights are views."""

    def __init__(self, operations: list[Operation], platform: Platform) -> None:
        self._platform, self._module = platform, platform.module
        self._indices = {each: i for i, each in enumerate(operations)}
        self._homes: dict[int, Tensor] = {}
        self._stream = platform.module.Stream()
        self.buffers = [torch.empty(0, dtype=torch.uint8, device=platform.device) for _ in "ab"]
        self._arrivals: dict[int, tuple[int, Any]] = {}
        """By buffer: whose weights it is getting, and the event of their arrival."""

    def store(self, operation: Operation) -> None:
        """Takes what the kernel has just loaded."""
        index = self._indices[operation]
        buffer = self.buffers[index % 2]
        if index not in self._homes:
            size = _gather(operation.kernel.weights.values(), buffer)
            pinned = self._platform.pin_memory
            self._homes[index] = torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
            operation.run = functools.partial(self._run, index, operation.kernel)
        self._homes[index].copy_(buffer[: len(self._homes[index])])

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """Around a step. Nothing is left in flight, so that a graph can hold it all."""
        self._fetch(0)
        self._fetch(1)
        yield
        self._module.current_stream().wait_stream(self._stream)

    def _run(self, index: int, kernel: Any, *arguments: Any, **named: Any) -> Any:
        if self._arrivals[index % 2][0] != index:  # it is called out of turn
            self._fetch(index)
        self._module.current_stream().wait_event(self._arrivals[index % 2][1])
        result = kernel(*arguments, **named)
        self._fetch(index + 2)
        return result

    def _fetch(self, index: int) -> None:
        if (home := self._homes.get(index)) is None:
            return
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream):
            self.buffers[index % 2][: len(home)].copy_(home, non_blocking=home.is_pinned())
        self._arrivals[index % 2] = index, self._stream.record_event()


def _gather(tensors: Iterable[Tensor], buffer: Tensor) -> int:
    """Moves them into the buffer, one after another, and returns where they end."""
    end = 0
    for tensor in tensors:
        start, end = end, end + -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        if end > len(buffer):
            buffer.resize_(end)  # the views made so far follow its storage
        old, place = tensor.detach(), start // tensor.itemsize
        tensor.set_(buffer.untyped_storage(), place, old.shape, old.stride()).copy_(old)
    return end
