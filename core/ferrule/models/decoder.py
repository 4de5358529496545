"""The one decoder. A family only says which blocks it has."""

import copy
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from ferrule.backend import Step
from ferrule.config import EngineConfig
from ferrule.models import weights
from ferrule.models.blocks import Block
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.choice import Chooser
from ferrule.models.model import Model, Sizes
from ferrule.models.operation import Operation
from ferrule.progress import Progress

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Decoder(Model):
    sizes: Sizes
    embedding: Operation
    layers: list[Sequence[Block]]
    norm: Operation
    head: Operation
    tied: bool
    """The head's weight is the embedding's."""
    soft_cap: float | None
    """Of the logits."""
    spare: str
    """A pattern for the names of tensors that checkpoints have and the decoder does not need."""

    def __post_init__(self) -> None:
        self.embedding.name, self.norm.name, self.head.name = "embedding", "norm", "head"
        for index, layer in enumerate(self.layers):
            for name, operation in (each for block in layer for each in block.operations()):
                operation.name, operation.layer = name, index

    @property
    def weight_bytes(self) -> int:
        return sum(weights.weight_bytes(operation.spec) for operation in self._untied())

    def load(self, config: EngineConfig, checkpoint: Checkpoint, chooser: Chooser) -> None:
        platform, total = chooser.platform, self.weight_bytes
        store = weights.open_store(config, checkpoint, platform)
        with Progress(
            total=total, desc="Loading", unit="B", unit_scale=True, disable=None, delay=0.5
        ) as bar:
            for operation in self._untied():
                tensors = weights.read_weights(operation, store, platform.device)
                operation.kernel.load(tensors)
                if self.tied and operation is self.embedding:
                    self.head.kernel.load(tensors)
                bar.update(weights.weight_bytes(operation.spec))
        if unused := [name for name in store.unused() if not re.search(self.spare, name)]:
            logger.warning(
                "The model has no use for %d tensors, such as %s.", len(unused), unused[0]
            )

    def __call__(self, token_ids: Tensor, steps: Sequence[Step]) -> Tensor:
        x = self.embedding(token_ids)
        for layer in self.layers:
            for block in layer:
                x = block(x, steps)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.head(self.norm(hidden)), self.soft_cap
        return (logits / cap).tanh_().mul_(cap) if cap else logits

    def operations(self) -> Iterator[Operation]:
        yield self.embedding
        for layer in self.layers:
            yield from _operations(layer)
        yield self.norm
        yield self.head

    def abridged(self) -> Self:
        short = copy.copy(self)
        kinds = {tuple(each.spec for each in _operations(layer)): layer for layer in self.layers}
        short.layers = list(kinds.values())
        return short

    def _untied(self) -> Iterator[Operation]:
        return (each for each in self.operations() if not (self.tied and each is self.head))


def _operations(layer: Sequence[Block]) -> list[Operation]:
    return [operation for block in layer for _, operation in block.operations()]
