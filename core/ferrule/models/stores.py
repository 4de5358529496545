"""Where tensors come from: safetensors files, the caller, or a generator of random numbers."""

import re
from collections.abc import Collection, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ferrule.backend import Format, Platform, Quantised
from ferrule.errors import FerruleError, describe
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.quantisation import scheme_of
from ferrule.models.quantisation.scheme import Scheme

_PIECE = 2**24  # elements
_MAPPED_BYTES = 2**28
# A checkpoint with a vision tower has the decoder's tensors under this, in one of two places.
_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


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
        module = module_of(name)
        if self.scheme and any(module + mark in self.saved_as for mark in self.scheme.marks):
            return self.scheme.format(module, lambda suffix: module + suffix in self.saved_as)
        return None

    def read(self, names: Sequence[str], out: Tensor) -> None:
        """Fills `out` with the named tensors, one below the other."""
        parts = [self._widened(name) for name in names]
        shapes = [tuple(part.shape) for part in parts]
        sizes = [part.numel() for part in parts]
        stackable = out.shape[1:] in ((), (1,)) or all(
            shape[-1:] == out.shape[-1:] for shape in shapes
        )
        if not stackable or sum(sizes) != out.numel():
            raise self.misfit(names, shapes, tuple(out.shape))
        for part, place in zip(parts, out.view(-1).split(sizes), strict=True):
            self._copy(part.reshape(-1), place)

    def read_tied(self, names: Sequence[str], out: Tensor) -> None:
        """Fills `out` with a tensor that may be saved under any of these names."""
        first, *copies = [name for name in names if name in self] or names[:1]
        for name in copies:
            if not torch.equal(self._widened(first), self._widened(name)):
                raise FerruleError(
                    f"{self.title} says tie_word_embeddings, but its {name} differs from its "
                    f'{first}: to use both, pass hf_overrides={{"tie_word_embeddings": false}}'
                )
        self.read([first], out)

    def quantised(self, name: str) -> Quantised:
        """On the device."""
        module, form = module_of(name), self.format(name)
        assert self.scheme and form

        def fetch(suffix: str, *dtypes: torch.dtype) -> Tensor:
            saved = self.tensor(module + suffix, *dtypes)
            if saved.is_floating_point() and saved.itemsize == 1:  # few devices have these
                saved = saved.view(torch.uint8)
            out = torch.empty(saved.shape, dtype=saved.dtype, device=self.device)
            self._copy(saved.reshape(-1), out.view(-1))
            return out

        try:
            matrix = self.scheme.read(module, lambda end: module + end in self.saved_as, fetch)
            outline = form.outline(form.shape_of(matrix))
            for field, found, wanted in zip(matrix._fields, matrix, outline, strict=True):
                if found is not None and wanted is not None and found.shape != wanted.shape:
                    sizes = f"{tuple(found.shape)}, not {tuple(wanted.shape)}"
                    raise FerruleError(f"its {field} come to {sizes}")
        except (RuntimeError, IndexError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise FerruleError(
                f"{module} in {self.title} is not as its quantization_config says: "
                f"{describe(error)}"
            ) from None
        return matrix

    def tensor(self, name: str, *dtypes: torch.dtype) -> Tensor:
        """As it was saved. By default it must be floating-point, of 16 bits or more."""
        if name not in self.saved_as:
            raise FerruleError(self._absent(name))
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

    def changes(self, name: str) -> bool:
        """Whether it is meant to replace this weight of a running model."""
        return True

    def unused(self) -> list[str]:
        return sorted(self.saved_as.keys() - self.used)

    def misfit(self, names: Sequence[str], shapes: Sequence[object], wanted: object) -> Exception:
        return FerruleError(
            f"{_sum_of(names)} in {self.title} is {_sum_of(shapes)}, but "
            f"config.json calls for {wanted}: use the config that these weights had"
        )

    def _absent(self, name: str) -> str:
        return (
            f"{self.title} has no tensor {name}, which its config.json calls for: fetch the "
            "checkpoint again, or mend the config"
        )

    def _get(self, saved_as: str) -> Tensor:
        raise NotImplementedError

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
        for path, assigned in checkpoint.weight_files().items():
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


class Patched(Store):
    """Tensors that the caller gives. Others of the same operation come from under them."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        under: Store | None,
        stale: Set[str],
        platform: Platform,
        scheme: Scheme | None,
    ) -> None:
        """`stale` are those that have been replaced before."""
        for name, tensor in tensors.items():
            if not (isinstance(name, str) and isinstance(tensor, Tensor)) or tensor.is_meta:
                raise FerruleError(f"{name!r} must be a name, with a tensor that has data")
        self._tensors = {unwrapped(name): tensor for name, tensor in tensors.items()}
        self.given, self._under = set(self._tensors), under
        hidden = {*stale, *self.given}
        # Old scales do not go with new weights.
        hidden |= {module_of(x) + mark for x in hidden for mark in (scheme.marks if scheme else ())}
        kept = under.saved_as.keys() - hidden if under else set()
        super().__init__("the update", kept | self.given, platform, scheme)
        self._pin_memory = False  # they may be on any device

    def changes(self, name: str) -> bool:
        marks = self.scheme.marks if self.scheme else ()
        return name in self.given or any(module_of(name) + mark in self.given for mark in marks)

    def unused(self) -> list[str]:
        return sorted(self.given - self.used)

    def _absent(self, name: str) -> str:
        return f"the update needs {name} too, since it is packed with a tensor that is given"

    def _get(self, saved_as: str) -> Tensor:
        if saved_as in self.given or self._under is None:
            return self._tensors[saved_as].detach()
        return self._under._get(self._under.saved_as[saved_as])


class Random(Store):
    """Weights for benchmarks, which keep every activation finite."""

    def __init__(self, platform: Platform) -> None:
        super().__init__("random weights", (), platform, None)
        self._generator = torch.Generator(platform.device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return True

    def read(self, names: Sequence[str], out: Tensor) -> None:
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
