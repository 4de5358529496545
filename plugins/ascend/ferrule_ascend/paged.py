"""What the attention of every chip has in common."""

import functools
from typing import TypeVar

import torch
from torch import Tensor

from ferrule.backend import AttentionSpec, LatentSpec, NormSpec, Paged
from ferrule_ascend.norm import rms_norm

S = TypeVar("S", AttentionSpec, LatentSpec)

_MASK_SIZE = 2048


class AscendPaged(Paged[S]):
    """It stands before the interface in a kernel's bases."""

    block_size = 128
    capturable = True
    private = True  # no operator promises to ignore NaN past a length, and the 310P's cache is NZ

    def norm(self, x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
        return rms_norm(x, weight, spec)


@functools.cache
def causal_mask(hidden: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`hidden` above the diagonal. The operators tile this one square over any lengths."""
    return torch.full((_MASK_SIZE, _MASK_SIZE), hidden, dtype=dtype).triu(1).to(device)
