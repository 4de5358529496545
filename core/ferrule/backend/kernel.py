"""What all kernels have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Set
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ferrule.backend.platform import Platform

Weights = dict[str, Tensor]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """Describes an operation. A field with a default is a feature, and the default is "off"."""

    dtype: torch.dtype

    float32_weights: ClassVar[Set[str]] = frozenset()
    """These are given in float32, and the other weights in `dtype`."""

    @property
    def features(self) -> set[str]:
        """The names of the features that are on."""
        return {
            field.name
            for field in dataclasses.fields(self)
            if field.default not in (dataclasses.MISSING, getattr(self, field.name))
        }

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors of a checkpoint that `Kernel.load` is given."""
        return {}

    def weight_dtype(self, name: str) -> torch.dtype:
        return torch.float32 if name in self.float32_weights else self.dtype


S = TypeVar("S", bound=Spec)


class Kernel(Generic[S]):
    """Computes one operation of a model. The first class that takes a spec serves it.

    A plugin subclasses an interface such as `Linear`, and either overrides a narrow step of the
    reference or replaces `__call__` with a fused kernel.
    """

    handles: ClassVar[Set[str]] = frozenset()
    """The features that this class computes; a spec with any other goes to the next class.

    So an old plugin can be slow on a new model, but never wrong. A reference is never asked.
    """

    capturable: ClassVar[bool] = True
    """Whether the platform's graphs can replay a call. Most cannot if it reads the host's data."""

    def __init__(self, spec: S, platform: Platform) -> None:
        self.spec = spec
        self.platform = platform
        self.weights: Weights = {}
        """All that `load` has kept. To sleep or to offload, the core moves these tensors' data
        between steps, so a kernel keeps no other view of them, nor their addresses."""

    @classmethod
    def refuses(cls, spec: S) -> str | None:
        """Why this class cannot serve a spec whose features it handles, or None if it can."""
        return None

    def pack(self, weights: Weights) -> Weights:
        """Turns the checkpoint's tensors, on the device, into those that the kernel keeps.

        Another kernel may have been given the same tensors, so they must not be changed.
        """
        return weights

    @torch.inference_mode()
    def load(self, weights: Weights) -> None:
        """Keeps the packed weights as attributes. A later call overwrites them in place."""
        for name, tensor in self.pack(weights).items():
            if name in self.weights:
                self.weights[name].copy_(tensor)
            else:
                self.weights[name] = tensor
                setattr(self, name, tensor)
