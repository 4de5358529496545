"""The cache write and the attention of A2 and A3."""

import itertools

import torch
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
    require(key.dim() == 3 and key.shape[:2] == value.shape[:2], "a value for each key")
    sizes = key_cache.shape[2:], value_cache.shape[2:]
    require(sizes == (key.shape[1:], value.shape[1:]), "a cache of whole heads")
    blocks, offsets = paging.locate(slot_mapping, len(key), *key_cache.shape[:2])
    key_cache[blocks, offsets], value_cache[blocks, offsets] = key, value


@reference("npu::npu_fused_infer_attention_score_v2", "A2", "A3")
def fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    atten_mask: Tensor | None,
    learnable_sink: Tensor | None,
    dequant_scale_key: Tensor,
    dequant_scale_value: Tensor,
    key_quant_mode: int,
    value_quant_mode: int,
    block_table: Tensor,
    block_size: int,
    actual_seq_qlen: list[int],
    actual_seq_kvlen: list[int],
    num_query_heads: int,
    num_key_value_heads: int,
    softmax_scale: float,
    input_layout: str,
    sparse_mode: int,
    pre_tokens: int,
    next_tokens: int,
    return_softmax_lse: bool,
    workspace: object = None,
    out: object = None,
    **rest: object,
) -> Tensor:
    require_unset(rest)
    require(block_table is not None and not return_softmax_lse, "paging, to be modelled")
    tensors = [x for x in (query, key, value, query_rope, key_rope) if x is not None]
    require(query.dtype in HALVES, "float16 or bfloat16")
    require(all(tensor.is_contiguous() for tensor in tensors), "contiguous inputs")
    shape, scales = query.shape, (dequant_scale_key, dequant_scale_value)
    if key.dtype == torch.int8:
        require(input_layout == "BSND" and shape[1] == 1, "lone queries outside TND, for int8")
        require(learnable_sink is None and query_rope is None, "no sinks and no latents, for int8")
        require(key_quant_mode == value_quant_mode == 0, "scales by channel, to be modelled")
        key, value = (_widened(*pair, query) for pair in zip((key, value), scales, strict=True))
        query, actual_seq_qlen = query[:, 0], list(range(1, len(query) + 1))
    else:
        require(input_layout == "TND", "TND for 16-bit keys, to be modelled")
        require(all(each is None for each in scales), "no scales for 16-bit keys")
        require_one_dtype(*tensors)

    _, heads, size = query.shape
    kv_heads = num_key_value_heads or num_query_heads
    counts = [end - start for start, end in itertools.pairwise([0, *actual_seq_qlen])]
    require(heads == num_query_heads <= 256, "at most 256 heads")
    require(block_size in (128, 256, 384, 512), "a block size of 128, 256, 384 or 512")
    require(key.shape == value.shape == (len(key), block_size, kv_heads * size), "a flat cache")
    require(kv_heads * size <= 65535, "at most 65535 numbers to a token")
    require(key.numel() < 2**31, "a cache of under 2^31 numbers")
    most = 4096 if input_layout == "TND" else 65536
    require(len(counts) <= most, f"at most {most} requests")
    require(max(counts) > 1 or max(actual_seq_kvlen) <= 262144, "decodes within 262144 keys")
    _check_mask(sparse_mode, atten_mask, max(counts), pre_tokens, next_tokens)
    if learnable_sink is not None:
        fits = (learnable_sink.dtype, learnable_sink.shape) == (torch.bfloat16, (heads,))
        require(fits and size <= 128, "a bfloat16 sink for each head, and values of at most 128")

    if query_rope is None or key_rope is None:
        require(query_rope is key_rope, "both query_rope and key_rope, or neither")
        require(
            heads % kv_heads == 0 and heads <= 64 * kv_heads, "equal groups of at most 64 heads"
        )
        require(size in (64, 128), "a head size of 64 or 128")
    else:
        require((size, kv_heads) == (512, 1), "one latent of 512")
        require(heads <= 128 and heads.bit_count() == 1, "a power of two of heads, up to 128")
        shapes = (*query.shape[:2], 64), (*key.shape[:2], 64)
        require((query_rope.shape, key_rope.shape) == shapes, "turned parts of 64")
        # The wheel's help has these three limits, which the page has since dropped.
        require(block_size == 128, "latents in blocks of 128")
        require(max(counts) <= 16, "at most 16 queries to a request")
        require(sparse_mode == (3 if max(counts) > 1 else 0), "a mask just for several queries")
        query, key = torch.cat([query, query_rope], dim=2), torch.cat([key, key_rope], dim=2)
    return paging.attend(
        *(query, key, value, block_table, counts, actual_seq_kvlen, softmax_scale),
        before=pre_tokens if sparse_mode == 4 else 2**31,
        sinks=learnable_sink,
    ).view(shape)


def _widened(cache: Tensor, scales: Tensor, query: Tensor) -> Tensor:
    require(cache.dtype == torch.int8 and scales is not None, "int8 keys and values, with scales")
    require(scales.dtype == query.dtype, "scales in the query's dtype")
    size = query.shape[-1]
    require(scales.shape == (1, cache.shape[2] // size, size), "scales of [1, KV heads, size]")
    return cache * scales.flatten()


def _check_mask(mode: int, mask: Tensor | None, most_queries: int, before: int, after: int) -> None:
    if mode == 0:
        require(mask is None and most_queries == 1, "lone queries and no mask, to be modelled")
        return
    require(mode == 3 or (mode, after) == (4, 0), "a causal mode, to be modelled")
    require(mode == 3 or (most_queries > 1 and before >= 0), "several queries, to heed pre_tokens")
    require(
        mask is not None and mask.itemsize == 1 and paging.is_causal(mask, 1),
        "an 8-bit mask of 2048 x 2048, with ones above the diagonal",
    )
