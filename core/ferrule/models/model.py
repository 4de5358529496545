"""A model as the worker sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule.backend import Step, Weights
from ferrule.config import EngineConfig
from ferrule.models.adapted import Adapted
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.choice import Chooser
from ferrule.models.operation import Operation
from ferrule.models.stores import Store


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


class Update(NamedTuple):
    parts: Collection[Hashable]
    apply: Callable[[], None]
    lacking: Mapping[Any, str] = {}
    """The parts that it leaves out of date, each with a tensor that would be needed."""


class Model(ABC):
    sizes: Sizes
    capturable = True
    """Whether a graph can replay what the model does between its operations."""
    notes: Sequence[str] = ()
    """What `ferrule doctor` should say of it."""
    sample: Sample | None = None
    """If there is one, the model is not trusted until its kernels have reproduced it."""
    adapted: Sequence[Adapted] = ()
    unscaled: Mapping[Operation, Weights] = {}
    """The attention whose cache scales have to be measured, with its other weights."""
    spare = "$^"
    """A pattern for the names of tensors that checkpoints have and the model does not need."""

    @property
    @abstractmethod
    def weight_bytes(self) -> int:
        """On the device."""

    @abstractmethod
    def load(self, config: EngineConfig, checkpoint: Checkpoint, chooser: Chooser) -> None:
        """Fills its kernels. It equips any operations that come to light only now."""

    @abstractmethod
    def stage(self, store: Store) -> Update:
        """Checks new weights, which can then replace those that it has loaded, in place."""

    @abstractmethod
    def parts(self) -> dict[Hashable, str]:
        """All that an update can replace, each with the name of one of its tensors."""

    @abstractmethod
    def tensors(self) -> Iterator[Tensor]:
        """Those on the device that hold its weights."""

    @abstractmethod
    def outline(self) -> dict[str, object]:
        """All that decides its mathematics, apart from the weights."""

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
