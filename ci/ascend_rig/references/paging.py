"""The arithmetic of a paged cache, whatever its layout."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .limits import require


def locate(slots: Tensor, tokens: int, blocks: int, block_size: int) -> tuple[Tensor, Tensor]:
    """The block and the offset of each slot."""
    require(slots.shape == (tokens,) == slots.unique().shape, "a distinct slot for each token")
    require(slots.min() >= 0 and slots.max() < blocks * block_size, "slots within the cache")
    return slots // block_size, slots % block_size


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    block_table: Tensor,
    counts: Sequence[int],
    lengths: Sequence[int],
    scale: float,
) -> Tensor:
    """Causal, over caches of [blocks, block_size, ...] that hold whole heads in order."""
    block_size, head_size = keys.shape[1], query.shape[2]
    require(block_table.dtype == torch.int32 and block_table.dim() == 2, "a 2-D int32 block table")
    require(len(counts) == len(lengths) == len(block_table), "lengths and blocks for each request")
    require(min(counts) > 0 and sum(counts) == len(query), "query lengths that cover the tokens")
    require(
        max(lengths) <= block_table.shape[1] * block_size, "blocks for the whole of each length"
    )
    outputs = []
    for q, length, row in zip(query.split(list(counts)), lengths, block_table, strict=True):
        require(len(q) <= length, "a key for each query")
        blocks = row[: -(-length // block_size)]
        require(blocks.min() >= 0 and blocks.max() < len(keys), "blocks within the cache")
        k, v = (
            c[blocks].flatten(0, 1)[:length].reshape(length, -1, head_size) for c in (keys, values)
        )
        q, k, v = (x.transpose(0, 1).float() for x in (q, k, v))
        visible = torch.ones(q.shape[1], length, dtype=torch.bool).tril(length - q.shape[1])
        outputs.append(
            F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
        )
    return torch.cat(outputs, dim=1).transpose(0, 1).to(query.dtype)


def is_causal(mask: Tensor, hidden: int) -> bool:
    """Whether it is the 2048 x 2048 square with `hidden` above the diagonal."""
    expected = _causal(hidden, mask.dtype)
    return mask.is_contiguous() and torch.equal(mask.view(torch.int64), expected.view(torch.int64))


@functools.cache
def _causal(hidden: int, dtype: torch.dtype) -> Tensor:
    return torch.full((2048, 2048), hidden, dtype=dtype).triu(1)
