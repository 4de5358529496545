"""The cache write and the attention of A2 and A3."""

import itertools

from torch import Tensor

from ..memory import place
from . import paging
from .limits import HALVES, reference, require, require_one_dtype, require_unset


@reference("npu::npu_scatter_pa_kv_cache", "A2", "A3")
def scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    cache_mode: str | None,
    **rest: object,
) -> None:
    require_unset(rest)
    tensors = key, value, key_cache, value_cache
    require(cache_mode in ("Norm", None), 'cache_mode="Norm", to be modelled')
    require(all(place(tensor) == "ND" for tensor in tensors), "the ND format")
    require(all(tensor.is_contiguous() for tensor in (*tensors, slot_mapping)), "contiguous inputs")
    require_one_dtype(*tensors)
    require(key.dim() == 3 and key_cache.shape[2:] == key.shape[1:], "a cache of whole heads")
    blocks, offsets = paging.locate(slot_mapping, len(key), *key_cache.shape[:2])
    key_cache[blocks, offsets], value_cache[blocks, offsets] = key, value


@reference("npu::npu_fused_infer_attention_score", "A2", "A3")
def fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    atten_mask: Tensor | None,
    block_table: Tensor,
    block_size: int,
    actual_seq_lengths: list[int],
    actual_seq_lengths_kv: list[int],
    num_heads: int,
    num_key_value_heads: int,
    scale: float,
    input_layout: str,
    sparse_mode: int,
    softmax_lse_flag: bool,
    workspace: object = None,
    out: object = None,
    **rest: object,
) -> Tensor:
    require_unset(rest)
    paged = input_layout == "TND" and block_table is not None
    require(paged and sparse_mode == 3 and not softmax_lse_flag, "paged causal TND, to be modelled")
    require_one_dtype(query, key, value)
    require(query.dtype in HALVES, "float16 or bfloat16")
    require(all(tensor.is_contiguous() for tensor in (query, key, value)), "contiguous inputs")

    _, heads, size = query.shape
    kv_heads = num_key_value_heads or num_heads
    require(heads == num_heads <= 256, "at most 256 heads")
    require(heads % kv_heads == 0 and heads // kv_heads <= 64, "equal groups of at most 64 heads")
    require(size in (64, 128, 192), "a head size of 64, 128 or 192")
    require(block_size in (128, 256, 384, 512), "a block size of 128, 256, 384 or 512")
    require(key.shape == value.shape == (len(key), block_size, kv_heads * size), "a flat cache")
    require(kv_heads * size <= 65535, "at most 65535 numbers to a token")
    require(
        atten_mask is not None and atten_mask.itemsize == 1 and paging.is_causal(atten_mask, 1),
        "an 8-bit mask of 2048 x 2048, with ones above the diagonal",
    )
    counts = [end - start for start, end in itertools.pairwise([0, *actual_seq_lengths])]
    require(len(counts) <= 4096, "at most 4096 requests")
    require(max(counts) > 1 or max(actual_seq_lengths_kv) <= 262144, "decodes within 262144 keys")
    return paging.attend(query, key, value, block_table, counts, actual_seq_lengths_kv, scale)
