"""The arithmetic of a paged cache, whatever its layout."""

import functools
from collections.abc import Sequence

import torch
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
    *,
    before: int = 2**31,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal, over caches of [blocks, block_size, ...] that hold whole heads in order.

    A query sees its own key, and so many `before` it.
    """
    block_size, kv_heads = keys.shape[1], keys[0, 0].numel() // query.shape[2]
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
        seen = torch.arange(max(0, length - len(q) - before), length)
        slots = blocks[seen // block_size], seen % block_size
        k, v = (c[slots].reshape(len(seen), kv_heads, -1).float() for c in (keys, values))
        scores = torch.einsum("qngd,knd->ngqk", q.unflatten(1, (kv_heads, -1)).float(), k) * scale
        distance = torch.arange(length - len(q), length)[:, None] - seen
        scores.masked_fill_((distance < 0) | (distance > before), -torch.inf)
        total = scores.logsumexp(dim=-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.float().view(kv_heads, -1, 1, 1))
        outputs.append(torch.einsum("ngqk,knd->qngd", (scores - total).exp(), v).flatten(1, 2))
    return torch.cat(outputs).to(query.dtype)


def is_causal(mask: Tensor, hidden: int) -> bool:
    """Whether it is the 2048 x 2048 square with `hidden` above the diagonal."""
    expected = _causal(hidden, mask.dtype)
    return mask.is_contiguous() and torch.equal(mask.view(torch.int64), expected.view(torch.int64))


@functools.cache
def _causal(hidden: int, dtype: torch.dtype) -> Tensor:
    return torch.full((2048, 2048), hidden, dtype=dtype).triu(1)
