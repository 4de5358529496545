"""Device tensors as the CPU sees them. The rig's device memory is the host's."""

from typing import Any

import torch
import torch_npu
from torch import Tensor


def host_view(value: Any) -> Any:
    """Like a real task, the view has only an address, and does not keep the memory alive."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator) and value.device.type == "npu":
        state = value.initial_seed(), value.get_offset()
        return torch.Generator().manual_seed(hash(state) % 2**32)
    if not isinstance(value, Tensor) or value.is_cpu:
        return value
    storage = value.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=value.dtype)
    view.set_(alias, value.storage_offset(), value.shape, value.stride())
    tiled = torch_npu.get_npu_format(value) == torch_npu.Format.FRACTAL_NZ
    vars(view)["place"] = "NZ" if tiled else "ND"
    return view


def place(tensor: Tensor) -> str:
    """Where an argument of a reference was: "host", or on the device as "ND" or "NZ"."""
    return vars(tensor).get("place", "host")
