"""Reads the weights of one operation at a time, from safetensors files or as random numbers."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ferrule.backend import Platform, Spec, Weights
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.operation import Operation, Source

_PIECE = 2**24  # elements
# A checkpoint with a vision tower has the decoder's tensors under this, in one of two places.
_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


class Store(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, names: Sequence[str], out: Tensor) -> None:
        """Fills `out` with the named tensors, one below the other."""

    def read_tied(self, names: Sequence[str], out: Tensor) -> None:
        """Fills `out` with a tensor that may be saved under any of these names."""

    def unused(self) -> list[str]: ...


class Files:
    def __init__(self, checkpoint: Checkpoint, pin_memory: bool = False) -> None:
        self._model, self._pin_memory = checkpoint.name, pin_memory
        self._homes: dict[str, tuple[Path, str]] = {}
        self._used: set[str] = set()
        for path, assigned in checkpoint.weight_files().items():
            present = set(_open(path).keys())
            if assigned and (absent := assigned - present):
                raise FerruleError(
                    f"{path} lacks {min(absent)}, which the index puts there: fetch it again"
                )
            self._homes |= {_WRAPPER.sub("", name): (path, name) for name in assigned or present}

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def read(self, names: Sequence[str], out: Tensor) -> None:
        parts = [self._tensor(name) for name in names]
        shapes = [tuple(part.shape) for part in parts]
        sizes = [part.numel() for part in parts]
        stackable = out.ndim == 1 or all(shape[-1:] == out.shape[-1:] for shape in shapes)
        if not stackable or sum(sizes) != out.numel():
            raise FerruleError(
                f"{_sum_of(names)} in {self._model} is {_sum_of(shapes)}, but "
                f"config.json calls for {tuple(out.shape)}: use the config that these weights had"
            )
        for part, place in zip(parts, out.view(-1).split(sizes), strict=True):
            self._copy(part.view(-1), place)

    def read_tied(self, names: Sequence[str], out: Tensor) -> None:
        first, *copies = [name for name in names if name in self._homes] or names[:1]
        for name in copies:
            if not torch.equal(self._tensor(first), self._tensor(name)):
                raise FerruleError(
                    f"{self._model} says tie_word_embeddings, but its {name} differs from its "
                    f'{first}: to use both, pass hf_overrides={{"tie_word_embeddings": false}}'
                )
        self.read([first], out)

    def check_unquantised(self) -> None:
        for name in self._homes:
            if name.endswith((".weight", "_proj")):
                self._tensor(name)

    def unused(self) -> list[str]:
        return sorted(self._homes.keys() - self._used)

    def _copy(self, source: Tensor, out: Tensor) -> None:
        """Through page-locked memory, a piece is read while the one before it is uploaded."""
        if not self._pin_memory:
            out.copy_(source)
            return
        for piece, place in zip(source.split(_PIECE), out.split(_PIECE), strict=True):
            # Converted here, since the device may lack the checkpoint's dtype.
            place.copy_(piece.to(out.dtype).pin_memory(), non_blocking=True)

    def _tensor(self, name: str) -> Tensor:
        if name not in self._homes:
            raise FerruleError(
                f"{self._model} has no tensor {name}, which its config.json calls for: fetch the "
                "checkpoint again, or mend the config"
            )
        self._used.add(name)
        # Mapped afresh each time, so that the pages already copied leave the process.
        path, saved_as = self._homes[name]
        tensor: Tensor = _open(path).get_tensor(saved_as)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise FerruleError(f"{name} is {tensor.dtype}: use an unquantised checkpoint")
        return tensor


class Random:
    """Weights for benchmarks, which keep every activation finite."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, names: Sequence[str], out: Tensor) -> None:
        out.normal_(1.0 if "norm" in names[0] else 0.0, 0.02, generator=self._generator)

    read_tied = read

    def unused(self) -> list[str]:
        return []


def open_store(config: EngineConfig, checkpoint: Checkpoint, platform: Platform) -> Store:
    if config.load_format == "dummy":
        return Random(platform.device)
    return Files(checkpoint, platform.pin_memory)


def weight_bytes(spec: Spec) -> int:
    shapes = spec.weight_shapes.items()
    return sum(math.prod(shape) * spec.weight_dtype(role).itemsize for role, shape in shapes)


def read_weights(operation: Operation, store: Store, device: torch.device) -> Weights:
    """One kernel's, before it packs them."""
    spec, weights = operation.spec, {}
    for role, shape in spec.weight_shapes.items():
        source = _present(operation.sources[role], store) or operation.sources[role]
        out = torch.empty(source.shape or shape, dtype=spec.weight_dtype(role), device=device)
        if source.names:
            (store.read_tied if source.tied else store.read)(source.names, out)
        weights[role] = (source.convert(out) if source.convert else out).reshape(shape).contiguous()
    return weights


def _present(source: Source, store: Store) -> Source | None:
    if not source.names or source.names[0] in store:
        return source
    return source.otherwise and _present(source.otherwise, store)


def _sum_of(terms: Sequence[object]) -> str:
    return " + ".join(map(str, terms if len(terms) < 5 else [*terms[:2], "...", terms[-1]]))


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        remedy = "fetch it again (in a git clone, with `git lfs pull`)"
        raise FerruleError(f"{path} is damaged ({describe(error)}): {remedy}") from None
