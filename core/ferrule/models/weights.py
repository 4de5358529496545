"""Fills a decoder's kernels, one at a time, from safetensors files or with random numbers."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ferrule.backend import Weights
from ferrule.errors import FerruleError, describe
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.decoder import Decoder, Operation
from ferrule.progress import Progress

logger = logging.getLogger(__name__)

_PIECE = 2**24  # elements


class Source(Protocol):
    def read(self, names: Sequence[str], out: Tensor) -> None:
        """Fills `out` with the named tensors, one below the other."""

    def read_tied(self, names: Sequence[str], out: Tensor) -> None:
        """Fills `out` with a tensor that may be saved under any of these names."""

    def unused(self) -> list[str]: ...


class Files:
    def __init__(self, checkpoint: Checkpoint, pin_memory: bool = False) -> None:
        self._model, self._pin_memory = checkpoint.name, pin_memory
        self._homes: dict[str, Path] = {}
        self._used: set[str] = set()
        for path, assigned in checkpoint.weight_files().items():
            present = set(_open(path).keys())
            if assigned and (absent := assigned - present):
                raise FerruleError(
                    f"{path} lacks {min(absent)}, which the index puts there: fetch it again"
                )
            self._homes |= dict.fromkeys(assigned or present, path)

    def read(self, names: Sequence[str], out: Tensor) -> None:
        parts = [self._tensor(name) for name in names]
        shapes = [tuple(part.shape) for part in parts]
        stackable = all(shape and shape[1:] == out.shape[1:] for shape in shapes)
        if not stackable or sum(shape[0] for shape in shapes) != len(out):
            raise FerruleError(
                f"{' + '.join(names)} in {self._model} is {' + '.join(map(str, shapes))}, but "
                f"config.json calls for {tuple(out.shape)}: use the config that these weights had"
            )
        for part, rows in zip(parts, out.split([shape[0] for shape in shapes]), strict=True):
            self._copy(part, rows)

    def read_tied(self, names: Sequence[str], out: Tensor) -> None:
        first, *copies = [name for name in names if name in self._homes] or names[:1]
        for name in copies:
            if not torch.equal(self._tensor(first), self._tensor(name)):
                raise FerruleError(
                    f"{self._model} says tie_word_embeddings, but its {name} differs from its "
                    f'{first}: to use both, pass hf_overrides={{"tie_word_embeddings": false}}'
                )
        self.read([first], out)

    def unused(self) -> list[str]:
        return sorted(name for name in self._homes.keys() - self._used if "rotary_emb" not in name)

    def _copy(self, source: Tensor, out: Tensor) -> None:
        """Through page-locked memory, a piece is read while the one before it is uploaded."""
        if not self._pin_memory:
            out.copy_(source)
            return
        for piece, place in zip(
            source.view(-1).split(_PIECE), out.view(-1).split(_PIECE), strict=True
        ):
            place.copy_(piece.pin_memory(), non_blocking=True)

    def _tensor(self, name: str) -> Tensor:
        if name not in self._homes:
            raise FerruleError(
                f"{self._model} has no tensor {name}, which its config.json calls for: fetch the "
                "checkpoint again, or mend the config"
            )
        self._used.add(name)
        # Mapped afresh each time, so that the pages already copied leave the process.
        tensor: Tensor = _open(self._homes[name]).get_tensor(name)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise FerruleError(f"{name} is {tensor.dtype}: use an unquantised checkpoint")
        return tensor


class Random:
    """Weights for benchmarks, which keep every activation finite."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def read(self, names: Sequence[str], out: Tensor) -> None:
        out.normal_(1.0 if "norm" in names[0] else 0.0, 0.02, generator=self._generator)

    read_tied = read

    def unused(self) -> list[str]:
        return []


def weight_bytes(model: Decoder) -> int:
    return sum(
        math.prod(shape) * kernel.spec.dtype.itemsize
        for _, _, kernel in _untied(model)
        for shape in kernel.spec.weight_shapes.values()
    )


def read_weights(
    model: Decoder, operation: Operation, source: Source, device: torch.device
) -> Weights:
    """One kernel's, as the checkpoint has them."""
    (name, layer, kernel), sources, weights = operation, model.spec.sources, {}
    for role, shape in kernel.spec.weight_shapes.items():
        weights[role] = out = torch.empty(shape, dtype=kernel.spec.dtype, device=device)
        if model.spec.tied and name in ("embedding", "head"):
            source.read_tied([*sources["embedding"][role], *sources["head"][role]], out)
        else:
            source.read([each.format(layer=layer) for each in sources[name][role]], out)
    return weights


def load_weights(model: Decoder, source: Source, device: torch.device) -> None:
    total = weight_bytes(model)
    with Progress(
        total=total, desc="Loading", unit="B", unit_scale=True, disable=None, delay=0.5
    ) as bar:
        for operation in _untied(model):
            weights = read_weights(model, operation, source, device)
            operation.kernel.load(weights)
            if model.spec.tied and operation.kernel is model.embedding:
                model.head.load(weights)
            bar.update(sum(weight.nbytes for weight in weights.values()))
    if unused := source.unused():
        logger.warning("The model has no use for %d tensors, such as %s.", len(unused), unused[0])


def _untied(model: Decoder) -> Iterator[Operation]:
    return (op for op in model.operations() if not (model.spec.tied and op.kernel is model.head))


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        remedy = "fetch it again (in a git clone, with `git lfs pull`)"
        raise FerruleError(f"{path} is damaged ({describe(error)}): {remedy}") from None
