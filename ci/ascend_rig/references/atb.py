"""The cache write and the attention of 310P. ATB takes other layouts on other chips."""

from typing import Any

import torch
from torch import Tensor

from ..memory import place
from . import paging
from .limits import reference, require, require_one_dtype


@reference("atb::_npu_reshape_and_cache", "310P")
def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    require(key.dim() == 3 and key.shape == value.shape, "keys and values of [tokens, heads, size]")
    require(slot_indices.dtype == torch.int32, "int32 slots")
    for new, cache in (key, key_cache), (value, value_cache):
        by_token = _by_token(cache, new, new.shape[1])
        blocks, offsets = paging.locate(slot_indices, len(new), *by_token.shape[:2])
        by_token[blocks, offsets] = new.reshape(len(new), -1, 16)


@reference("atb::_npu_paged_attention", "310P")
def paged_attention(query: Tensor, workspace: object, **rest: Any) -> None:
    _attend([1] * len(query), query, **rest)


@reference("atb::_npu_paged_attention_splitfuse_v2", "310P")
def paged_attention_splitfuse(seq_len: Tensor, mask: Tensor, mask_type: int, **rest: Any) -> None:
    require(place(seq_len) == "host" and seq_len.dtype == torch.int32, "int32 counts on the host")
    require(
        place(mask) == "ND" and mask.dtype == torch.float16 and paging.is_causal(mask, -10000),
        "a float16 ND mask of 2048 x 2048, with -10000 above the diagonal",
    )
    _attend(seq_len.tolist(), **rest)


def _attend(
    counts: list[int],
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_heads: int,
    num_kv_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
) -> None:
    require(query.dim() == 3 and query.shape[1] == num_heads, "a query of [tokens, heads, size]")
    require(num_heads % num_kv_heads == 0, "equal groups of heads")
    require(out.shape == query.shape and out.is_contiguous(), "a contiguous output like the query")
    require(place(context_lens) == "ND", "lengths on the device")
    require(context_lens.dtype == torch.int32, "int32 lengths")
    keys, values = (_by_token(cache, query, num_kv_heads) for cache in (key_cache, value_cache))
    require(keys.shape[1] * query.shape[2] <= 128 * 128, "block size * head size of at most 16384")
    lengths = context_lens.tolist()
    out.copy_(paging.attend(query, keys, values, block_table, counts, lengths, scale_value))


def _by_token(cache: Tensor, heads: Tensor, kv_heads: int) -> Tensor:
    """A view of [blocks, tiles, block_size, 16] as [blocks, block_size, tiles, 16]."""
    require_one_dtype(cache, heads)
    require(cache.dtype == torch.float16 and place(cache) == "NZ", "a float16 cache in NZ")
    size = heads.shape[2]
    require(size % 16 == 0 and size <= 256, "a head size that is a multiple of 16, up to 256")
    require(cache.shape[1::2] == (kv_heads * size // 16, 16), "a cache in tiles of 16")
    require(cache.shape[2] in (64, 128), "a block size of 64 or 128")
    return cache.transpose(1, 2)
