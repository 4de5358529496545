"""Where tensors come from: safetensors files, the caller, or a generator of random numbers."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ferrule.backend import Format, Platform, Quantised
from ferrule.errors import FerruleError, describe
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.quantisation import scheme_of
from ferrule.models.quantisation.scheme import Has, Scheme

_PIECE = 2**24  # elements
_MAPPED_BYTES = 2**28
# A checkpoint with a vision tower has the decoder's tensors under this, in one of two places.
_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


class MissingTensorError(FerruleError):
    def __init__(self, name: str, title: str) -> None:
        super().__init__(
            f"{title} has no tensor {name}, which its config.json calls for: fetch the "
            "checkpoint again, or mend the config"
        )
        self.name = name


class Store:
    """A quantised matrix goes by the name that it would have had unquantised."""

    def __init__(
        self, title: str, names: Collection[str], platform: Platform, scheme: Scheme | None
    ):
        self.title, self.scheme, self.device = title, scheme, platform.device
        self.saved_as = {unwrapped(name): name for name in names}
        self.used: set[str] = set()
        self._pin_memory = platform.pin_memory

    def __contains__(self, name: str) -> bool:
        return name in self.saved_as or self.format(name) is not None

    def format(self, name: str) -> Format | None:
        found = self._quantised_module(name)
        return self.scheme.format(*found) if self.scheme and found else None

    def read(self, names: Sequence[str], out: Tensor, heights: Sequence[int] | None = None) -> None:
        """Fills `out` with the named tensors, one below the other."""
        parts = [self._widened(name) for name in names]
        shapes = [tuple(part.shape) for part in parts]
        sizes = [part.numel() for part in parts]
        if out.shape[1:] in ((), (1,)):
            stackable = all(part.squeeze().ndim <= 1 for part in parts)
        else:
            stackable = all(shape[-1:] == out.shape[-1:] for shape in shapes)
        if heights and [len(part) for part in parts] != list(heights):
            raise self.misfit(names, shapes, f"{_sum_of(heights)} rows")
        if not stackable or sum(sizes) != out.numel():
            raise self.misfit(names, shapes, tuple(out.shape))
        for part, place in zip(parts, out.view(-1).split(sizes), strict=True):
            self._copy(part.reshape(-1), place)

    def read_tied(self, names: Sequence[str], out: Tensor) -> None:
        """Fills `out` with a tensor that may be saved under any of these names."""
        newest = max(self.newness([name]) for name in names)
        present = [name for name in names if name in self and self.newness([name]) == newest]
        first, *copies = present or names[:1]
        for name in copies:
            if not torch.equal(self._widened(first), self._widened(name)):
                raise FerruleError(
                    f"{self.title} says tie_word_embeddings, but its {name} differs from its "
                    f'{first}: to use both, pass hf_overrides={{"tie_word_embeddings": false}}'
                )
        self.read([first], out)

    def quantised(self, name: str) -> Quantised:
        """On the device."""
        module, form, saved = module_of(name), self.format(name), self._quantised_module(name)
        assert self.scheme and form and saved

        def fetch(suffix: str, *dtypes: torch.dtype) -> Tensor:
            part = self.tensor(module + suffix, *dtypes)
            if part.is_floating_point() and part.itemsize == 1:  # few devices have these
                part = part.view(torch.uint8)
            out = torch.empty(part.shape, dtype=part.dtype, device=self.device)
            self._copy(part.reshape(-1), out.view(-1))
            return out

        try:
            matrix = self.scheme.read(*saved, fetch)
            outline = form.outline(form.shape_of(matrix))
            for field, found, wanted in zip(matrix._fields, matrix, outline, strict=True):
                if found is not None and wanted is not None and found.shape != wanted.shape:
                    sizes = f"{tuple(found.shape)}, not {tuple(wanted.shape)}"
                    raise FerruleError(f"its {field} come to {sizes}")
        except (RuntimeError, IndexError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError | MissingTensorError):
                raise
            raise FerruleError(
                f"{module} in {self.title} is not as its quantization_config says: "
                f"{describe(error)}"
            ) from None
        return matrix

    def tensor(self, name: str, *dtypes: torch.dtype) -> Tensor:
        """As it was saved. By default it must be floating-point, of 16 bits or more."""
        if name not in self.saved_as:
            raise MissingTensorError(name, self.title)
        self.used.add(name)
        tensor = self._get(self.saved_as[name])
        if dtypes and tensor.dtype not in dtypes:
            raise FerruleError(f"{name} is {tensor.dtype}, not {dtypes[0]}")
        if not dtypes and not (tensor.is_floating_point() and tensor.itemsize > 1):
            raise FerruleError(
                f"{name} in {self.title} is {tensor.dtype}, with no scales or no "
                "quantization_config: use the unquantised checkpoint, or fetch this one again"
            )
        return tensor

    def newness(self, names: Iterable[str]) -> int:
        """Where it has a weight under several names, the newest counts."""
        return 0

    def unused(self) -> list[str]:
        return sorted(self.saved_as.keys() - self.used)

    def misfit(self, names: Sequence[str], shapes: Sequence[object], wanted: object) -> Exception:
        return FerruleError(
            f"{_sum_of(names)} in {self.title} is {_sum_of(shapes)}, but "
            f"config.json calls for {wanted}: use the config that these weights had"
        )

    def _get(self, saved_as: str) -> Tensor:
        raise NotImplementedError

    def _quantised_module(self, name: str) -> tuple[str, Has] | None:
        """By the name that it was saved under, which is what a scheme's patterns are for."""
        module, saved = module_of(name), self.saved_as
        for mark in self.scheme.marks if self.scheme else ():
            if module + mark in saved:
                return saved[module + mark].removesuffix(mark), lambda end: module + end in saved
        return None

    def _widened(self, name: str) -> Tensor:
        if self.scheme and (form := self.format(name)):
            matrix = form.widen(self.quantised(name))
            return matrix.mT if self.scheme.transposes else matrix
        return self.tensor(name)

    def _copy(self, source: Tensor, out: Tensor) -> None:
        """Through page-locked memory, a piece is read while the one before it is uploaded."""
        if not self._pin_memory or source.device == out.device:
            out.copy_(source)
            return
        for piece, place in zip(source.split(_PIECE), out.split(_PIECE), strict=True):
            # Converted here, since the device may lack the checkpoint's dtype.
            place.copy_(piece.to(out.dtype).pin_memory(), non_blocking=True)


class Files(Store):
    def __init__(self, checkpoint: Checkpoint, platform: Platform) -> None:
        self.checkpoint = checkpoint
        self._homes: dict[str, Path] = {}
        self._open: dict[Path, Any] = {}
        self._bytes_read = 0
        for path, assigned in checkpoint.weight_files.items():
            present = set(_open_file(path).keys())
            if assigned and (absent := assigned - present):
                raise FerruleError(
                    f"{path} lacks {min(absent)}, which the index puts there: fetch it again"
                )
            self._homes |= dict.fromkeys(assigned or present, path)
        super().__init__(checkpoint.name, self._homes, platform, scheme_of(checkpoint))

    def _get(self, saved_as: str) -> Tensor:
        """Files are mapped afresh now and then, so that the pages copied leave the process."""
        if self._bytes_read > _MAPPED_BYTES:
            self._open, self._bytes_read = {}, 0
        if (path := self._homes[saved_as]) not in self._open:
            self._open[path] = _open_file(path)
        tensor: Tensor = self._open[path].get_tensor(saved_as)
        self._bytes_read += tensor.nbytes
        return tensor


class Random(Store):
    """Weights for benchmarks, which keep every activation finite."""

    def __init__(self, platform: Platform) -> None:
        super().__init__("random weights", (), platform, None)
        self._generator = torch.Generator(platform.device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, names: Sequence[str], out: Tensor, heights: Sequence[int] | None = None) -> None:
        out.normal_(1.0 if "norm" in names[0] else 0.0, 0.02, generator=self._generator)

    read_tied = read


def unwrapped(name: str) -> str:
    return _WRAPPER.sub("", name)


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def _open_file(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        remedy = "fetch it again (in a git clone, with `git lfs pull`)"
        raise FerruleError(f"{path} is damaged ({describe(error)}): {remedy}") from None


def _sum_of(terms: Sequence[object]) -> str:
    return " + ".join(map(str, terms if len(terms) < 5 else [*terms[:2], "...", terms[-1]]))
