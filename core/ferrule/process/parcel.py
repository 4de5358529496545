"""Tensors on their way to the engine's process: a file of bytes, and a list of what they are."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ferrule.errors import FerruleError, describe
from ferrule.process.messages import Packed, Parcel

Tensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_ALIGNMENT = 64


def pack(tensors: Tensors, path: Path) -> Parcel:
    """One at a time, since an iterator may reuse its tensors or have no room for them all."""
    contents = []
    try:
        with path.open("xb") as file:
            for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
                if not (isinstance(name, str) and isinstance(tensor, Tensor)) or tensor.is_meta:
                    raise FerruleError(f"{name!r} must be a name, with a tensor that has data")
                dtype = str(tensor.dtype).removeprefix("torch.")
                contents.append(Packed(name, dtype, list(tensor.shape), file.tell()))
                flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
                flat.view(tensor.shape).copy_(tensor.detach())
                file.write(flat.view(torch.uint8).numpy().data)
                file.write(bytes(-file.tell() % _ALIGNMENT))
    except OSError as error:
        raise FerruleError(
            f"the tensors cannot be written to {path.parents[1]} ({describe(error)}): "
            "set TMPDIR to a folder that has room for them"
        ) from error
    except (TypeError, ValueError) as error:
        raise FerruleError(
            f"new weights are a folder, or names with tensors ({describe(error)})"
        ) from error
    return Parcel(os.fspath(path), contents)


def unpack(parcel: Parcel) -> dict[str, Tensor]:
    """They are mapped, not read."""
    data = torch.from_file(parcel.path, size=Path(parcel.path).stat().st_size, dtype=torch.uint8)
    tensors = {}
    for name, dtype_name, shape, start in parcel.contents:
        dtype = getattr(torch, dtype_name)
        size = torch.Size(shape).numel() * dtype.itemsize
        tensors[name] = data[start : start + size].view(dtype).view(shape)
    return tensors
