"""A model as the worker sees it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.backend import Step
from ferrule.config import EngineConfig
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.choice import Chooser
from ferrule.models.operation import Operation


class Sizes(NamedTuple):
    dtype: torch.dtype
    vocab_size: int
    width: int
    layers: int
    max_length: int
    """The longest context that the model was made for."""
    default_length: int
    """A longer `max_model_len` than this changes what short prompts give."""


class Sample(NamedTuple):
    token_ids: Tensor
    logits: Tensor


class Model(ABC):
    sizes: Sizes
    capturable = True
    """Whether a graph can replay what the model does between its operations."""
    notes: Sequence[str] = ()
    """What `ferrule doctor` should say of it."""
    sample: Sample | None = None
    """If there is one, the model is not trusted until its kernels have reproduced it."""

    @property
    @abstractmethod
    def weight_bytes(self) -> int: ...

    @abstractmethod
    def load(self, config: EngineConfig, checkpoint: Checkpoint, chooser: Chooser) -> None:
        """Fills its kernels. It equips any operations that come to light only now."""

    @abstractmethod
    def __call__(self, token_ids: Tensor, steps: Sequence[Step]) -> Tensor:
        """[tokens] to the hidden states, [tokens, width]."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def operations(self) -> Iterator[Operation]: ...

    @abstractmethod
    def abridged(self) -> "Model":
        """Just enough of it to call every kind of kernel."""
