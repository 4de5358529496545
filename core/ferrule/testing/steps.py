"""Lets a reference follow the very steps that a kernel is given."""

import dataclasses
from typing import Any, TypeVar

import torch

from ferrule.backend import Cached, Kernel, Layout, Paged, Recurrent, Step
from ferrule.models.operation import Operation
from ferrule.worker.steps import Steps

K = TypeVar("K", bound=Kernel[Any])


def operation_of(kernel: Cached[Any], **fields: Any) -> Operation:
    operation = Operation(type(kernel), kernel.spec, **fields)
    operation.use(kernel)
    return operation


def equip(steps: Steps, operation: Operation, others: list[Any]) -> None:
    """Gives each of the others a cache of its own, for the steps of this operation."""
    for other in others:
        device = other.platform.device
        if isinstance(other, Paged):
            other.rope = operation.kernel.rope.to(device)
            other.cache = other.allocate(steps.total_blocks)
        elif isinstance(other, Recurrent):
            size = steps.total_blocks, -(-other.state_size // steps.cache.groups[-1].depth)
            other.blocks = torch.empty(size, dtype=torch.float32, device=device)


def on_host(step: Step) -> Step:
    """A lasting copy, for the reference to read."""
    arrays = {name: array.copy() for name, array in vars(step.host).items()}
    tensors: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    tensors["real_tokens"] = step.real_tokens.to("cpu", copy=True)
    return dataclasses.replace(step, host=Layout(**arrays), memo={}, **tensors)


def reference_for(kernel: type[K], interface: type[K]) -> type[K]:
    """The interface, with the kernel's block size if it has one."""
    size = {"block_size": kernel.block_size} if issubclass(kernel, Paged) else {}
    return type(interface.__name__, (interface,), size)
