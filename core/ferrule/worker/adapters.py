"""LoRA adapters on their way from files to the model's slots, and from slots to a step's tokens."""

import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import Ints, Platform
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.lora import stamp_of
from ferrule.models.adapted import Adapted
from ferrule.models.model import Model
from ferrule.models.peft import read_adapter
from ferrule.protocol import Adapter, StepPlan


@dataclass(eq=False)
class _Weights:
    """Each layer's two matrices, one after another, so that one copy takes all to the device."""

    numbers: Tensor
    shapes: list[torch.Size]
    digest: bytes


class Library:
    """Holds the adapters of unfinished requests, and the latest others. Any thread may use it."""

    def __init__(self, config: EngineConfig, model: Model, platform: Platform) -> None:
        self._config, self._model, self._pin_memory = config, model, platform.pin_memory
        self._held = weakref.WeakValueDictionary[tuple[str, str, int], _Weights]()
        self._latest: OrderedDict[_Weights, None] = OrderedDict()
        self._lock = threading.Lock()

    def prepare(self, adapter: Adapter) -> None:
        """Before the engine has a request. It raises an error if the adapter cannot be used."""
        with self._lock:
            weights = self._held.get(adapter.key)
        if weights is None:
            try:
                weights = self._read(Path(adapter.folder), adapter.stamp)
            except FerruleError as error:
                message = f"cannot use the adapter {adapter.folder}: {error}"
                raise FerruleError(message, "lora_path") from None
        with self._lock:
            weights = self._held.setdefault(adapter.key, weights)
            self._latest[weights] = None
            self._latest.move_to_end(weights)
            if len(self._latest) > self._config.max_cpu_loras:
                self._latest.popitem(last=False)
        adapter.weights, adapter.digest = weights, weights.digest

    def _read(self, folder: Path, stamp: str) -> _Weights:
        model = self._model
        pairs = read_adapter(folder, model.adapted, self._config.max_lora_rank, model.spare)
        if stamp_of(folder) != stamp:
            raise FerruleError("its files have changed since it was asked for: load it again")
        matrices = [matrix for pair in pairs.values() for matrix in pair]
        numbers, shapes = torch.cat([x.flatten() for x in matrices]), [x.shape for x in matrices]
        digest = hashlib.sha256(str(shapes).encode())
        digest.update(numbers.view(torch.uint8).numpy().data)
        return _Weights(
            numbers.pin_memory() if self._pin_memory else numbers, shapes, digest.digest()
        )


class Slots:
    """The scheduler says which slot a request takes, and this sees that its adapter is there."""

    def __init__(self, layers: Sequence[Adapted], num_rows: int) -> None:
        self._layers, self.number = layers, layers[0].kernel.spec.slots
        self._of_row = np.full(num_rows + 1, -1, np.int32)
        self._digests: dict[int, bytes] = {}

    def update(self, plan: StepPlan) -> None:
        for new in plan.admitted:
            self._of_row[new.row] = new.slot
            if (adapter := new.request.adapter) and self._digests.get(new.slot) != adapter.digest:
                self._digests.pop(new.slot, None)  # in case it is interrupted
                self._fill(new.slot, adapter.weights)
                self._digests[new.slot] = adapter.digest

    def forget(self) -> None:
        """For when the layers have been loaded again, which empties their slots."""
        self._digests.clear()

    def write(self, plan: StepPlan, outs: Sequence[Ints]) -> None:
        """The fields of `Adapters`, for a step that may be padded."""
        slots = np.full(len(outs[0]), -1, np.int32)
        slots[: plan.counts.sum()] = self._of_row[plan.rows].repeat(plan.counts)
        for out, values in zip(outs, arrange(slots, self.number), strict=True):
            out[:] = values

    def _fill(self, slot: int, weights: _Weights) -> None:
        platform = self._layers[0].kernel.platform
        numbers = weights.numbers.to(platform.device, non_blocking=platform.pin_memory)
        parts = numbers.split([shape.numel() for shape in weights.shapes])
        matrices = (part.view(shape) for part, shape in zip(parts, weights.shapes, strict=True))
        for layer in self._layers:
            layer.kernel.fill(slot, next(matrices), next(matrices))


def arrange(slots: Ints, num_slots: int) -> tuple[Ints, Ints, Ints]:
    """The fields of `Adapters`."""
    keys = (slots % (num_slots + 1)).astype(np.int16)  # which numpy sorts in linear time
    order = keys.argsort(kind="stable").astype(np.int32)
    return slots, order, keys[order].searchsorted(np.arange(num_slots + 1)).astype(np.int32)
