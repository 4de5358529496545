"""The one decoder. A family only says which blocks it has."""

import contextlib
import copy
import logging
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from ferrule.backend import Linear, MatrixSpec, Step, Weights
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.models import formats, weights
from ferrule.models.adapted import Adapted
from ferrule.models.blocks import Block
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.choice import Chooser
from ferrule.models.model import Model, Sizes, Update
from ferrule.models.offload import Offload
from ferrule.models.operation import Operation
from ferrule.models.patches import Patched
from ferrule.models.quantisation import SPARE
from ferrule.models.stores import Files, Random, Store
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
    offloaded: list[Operation] = field(default_factory=list)
    unscaled: dict[Operation, Weights] = field(default_factory=dict)
    _beside_scales: dict[Operation, Weights] = field(default_factory=dict)
    _offload: Offload | None = None

    def __post_init__(self) -> None:
        self.embedding.name, self.norm.name, self.head.name = "embedding", "norm", "head"
        for index, layer in enumerate(self.layers):
            for name, operation in (each for block in layer for each in block.operations()):
                operation.name, operation.layer = name, index

    def adapt(self, slots: int, rank: int) -> None:
        """Gives every projection within a layer room for adapters."""
        for block in (block for layer in self.layers for block in layer):
            for name, operation in list(block.operations()):
                if operation.interface is Linear:
                    setattr(block, name, Adapted.around(operation, slots, rank))
        self.adapted = [each for each in self.operations() if isinstance(each, Adapted)]

    @property
    def weight_bytes(self) -> int:
        away = [weights.weight_bytes(each.spec) for each in self.offloaded]
        total = sum(weights.weight_bytes(each.spec) for each in self._untied())
        return total - sum(away) + 2 * max(away, default=0)

    def load(self, config: EngineConfig, checkpoint: Checkpoint, chooser: Chooser) -> None:
        platform = chooser.platform
        store = Random(platform) if config.load_format == "dummy" else Files(checkpoint, platform)
        chooser.equip(formats.settle(self._untied(), store))
        self._offload = Offload(self.offloaded, platform) if self.offloaded else None
        self._fill(list(self._untied()), store)
        if unused := self._unused(store):
            logger.warning(
                "The model has no use for %d tensors, such as %s.", len(unused), unused[0]
            )

    def stage(self, store: Store) -> Update:
        if not isinstance(store, Patched):
            for operation in (everything := list(self._untied())):
                weights.check_finite(operation, store)
            return Update(everything, lambda: self._fill(everything, store))
        ready, lacking = store.sort(self._untied())
        if unused := self._unused(store):
            raise FerruleError(f"the model has no tensor {unused[0]}: use its checkpoint's names")

        def apply() -> None:
            self.unscaled = dict(self._beside_scales)  # any of the weights can change the keys
            self._fill(ready, store)

        return Update(ready, apply, lacking)

    def parts(self) -> dict[Hashable, str]:
        return {each: min(weights.all_names(each), default="") for each in self._untied()}

    def tensors(self) -> Iterator[Tensor]:
        yield from self._offload.buffers if self._offload else ()
        for operation in self.operations():
            yield from () if operation in self.offloaded else operation.kernel.weights.values()

    def outline(self) -> dict[str, object]:
        outline: dict[str, object] = {"tied embeddings": self.tied, "soft cap": self.soft_cap}
        for each in self.operations():
            place = each.name if each.layer is None else f"layer {each.layer}'s {each.name}"
            outline[place] = weights.unquantised(each.spec), each.rope
        return outline

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        specs = [each.spec for each in self.operations()]
        forms = {x.format for x in specs if isinstance(x, MatrixSpec) and x.format}
        notes = sorted(f"Weights are quantised: {', '.join(sorted(x.features))}." for x in forms)
        if self.offloaded:
            notes.append(f"The weights of {len(self.offloaded)} operations stay on the host.")
        return notes

    def __call__(self, token_ids: Tensor, steps: Sequence[Step]) -> Tensor:
        for each in self.adapted:
            each.adapters = steps[0].adapters
        with self._offload.fetching() if self._offload else contextlib.nullcontext():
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

    def _fill(self, operations: list[Operation], store: Store) -> None:
        total = sum(weights.weight_bytes(each.spec) for each in operations)
        with Progress(
            total=total, desc="Loading", unit="B", unit_scale=True, disable=None, delay=0.5
        ) as bar:
            for operation in operations:
                self._load(operation, weights.read_weights(operation, store))
                bar.update(weights.weight_bytes(operation.spec))

    def _load(self, operation: Operation, tensors: Weights) -> None:
        if shape := operation.spec.weight_shapes.get("cache_scales"):
            scales = tensors.pop("cache_scales", None)
            self.unscaled[operation] = self._beside_scales[operation] = copy.deepcopy(tensors)
            if scales is None:
                scales = torch.ones(shape, device=operation.kernel.platform.device)
            else:
                del self.unscaled[operation]
            tensors["cache_scales"] = scales
        operation.kernel.load(tensors)
        if self.tied and operation is self.embedding:
            self.head.kernel.load(tensors)
        if self._offload and operation in self.offloaded:
            self._offload.store(operation)

    def _unused(self, store: Store) -> list[str]:
        """A quantiser may add biases and scales, and to pass over one would be wrong."""
        unused = [x for x in store.unused() if not re.search(f"{self.spare}|{SPARE}", x)]
        if not store.scheme:
            return unused
        for name in (x for x in unused if x.endswith((".bias", ".scales"))):
            if store.tensor(name).any():
                raise FerruleError(f"{store.title} has {name}, which is not supported")
        return [name for name in unused if name not in store.used]

    def _untied(self) -> Iterator[Operation]:
        return (each for each in self.operations() if not (self.tied and each is self.head))


def _operations(layer: Sequence[Block]) -> list[Operation]:
    return [part for block in layer for _, each in block.operations() for part in each.parts()]
