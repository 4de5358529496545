"""The operators that take a row at a time, and the cast between layouts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .limits import CHIP, reference, require, require_one_dtype, require_unset


@reference("npu::npu_format_cast", "A2", "A3", "310P")
@reference("npu::_npu_format_cast", "A2", "A3", "310P")
def format_cast(input: Tensor, acl_format: int, **_: object) -> Tensor:
    require(acl_format in (2, 29), "ND or FRACTAL_NZ, to be modelled")
    return input  # the rig keeps the bytes of every format in row-major order


@reference("npu::npu_rms_norm", "A2", "A3", "310P")
def rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require(2 <= input.dim() <= 8, "2 to 8 dimensions")
    require(gamma.shape == input.shape[-1:], "a gamma over the last dimension")
    if CHIP == "310P":
        require_one_dtype(input, gamma)
        require(gamma.nbytes >= 32, "rows of at least 32 bytes")
    require(gamma.dtype in (input.dtype, torch.float32), "a gamma in the input's dtype or float32")
    factor = (input.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (input * factor * gamma).to(input.dtype), factor


@reference("npu::npu_swiglu", "A2", "A3")
def swiglu(input: Tensor, dim: int) -> Tensor:
    require(input.numel() and input.is_contiguous(), "a contiguous input that is not empty")
    require(input.shape[dim] % 2 == 0, "an even width")
    gate, up = input.float().chunk(2, dim)
    return (F.silu(gate) * up).to(input.dtype)


@reference("npu::npu_clipped_swiglu", "A2", "A3")
def clipped_swiglu(
    x: Tensor, dim: int, alpha: float, limit: float, bias: float, interleaved: bool, **rest: object
) -> Tensor:
    require_unset(rest)
    require(not interleaved, "halves, to be modelled")
    require(x.dim() > 1 and x.is_contiguous(), "a contiguous input of at least 2 dimensions")
    require(x.shape[dim] % 2 == 0, "an even width")
    gate, up = x.float().clamp(max=limit).chunk(2, dim)
    return (gate * (alpha * gate).sigmoid() * (up.clamp(min=-limit) + bias)).to(x.dtype)


@reference("npu::npu_mrope", "A2", "A3")
def mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    mrope_section: list[int] | None,
    rotary_mode: str,
    cache_mode: str,
) -> list[Tensor]:
    plain = not any(mrope_section or ()) and (rotary_mode, cache_mode) == ("half", "default")
    require(plain and cos_sin_cache.shape[1] == head_size, "plain RoPE, to be modelled")
    require_one_dtype(query, key, cos_sin_cache)
    require(head_size * query.itemsize % 64 == 0, "heads of a multiple of 64 bytes")
    require(query.dim() == key.dim() == 2, "a query and a key of [tokens, heads * size]")
    require(positions.shape == query.shape[:1] == key.shape[:1], "a position for each token")
    require(positions.min() >= 0 and positions.max() < len(cos_sin_cache), "cached positions")
    cos, sin = (half.tile(2) for half in cos_sin_cache[positions, None].chunk(2, dim=-1))
    return [_rotated(x.unflatten(1, (-1, head_size)), cos, sin).flatten(1) for x in (query, key)]


@reference("npu::npu_apply_rotary_pos_emb", "A2", "A3", "310P")
def apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str, rotary_mode: str
) -> None:
    require(layout == "TND" and query.dim() == key.dim() == 3, "the TND layout, to be modelled")
    require(rotary_mode == "half", 'rotary_mode="half"')
    require_one_dtype(query, key, cos, sin)
    tokens, _, size = query.shape
    require(size in (64, 128), "a head size of 64 or 128")
    require(tokens and key.shape[::2] == (tokens, size), "a key for each query, and some")
    require(cos.shape == sin.shape == (tokens, 1, size), "a cos and a sin of [tokens, 1, size]")
    for x in query, key:
        x.copy_(_rotated(x, cos, sin))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    return (x.float() * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)


@reference("npu::npu_top_k_top_p", "A2", "A3")
def top_k_top_p(logits: Tensor, p: Tensor | None, k: Tensor | None) -> Tensor:
    require(logits.dim() == 2 and (p is not None or k is not None), "2-D logits, and p or k")
    rows, width = logits.shape
    rising, order = logits.float().sort(dim=-1, stable=True)
    if k is not None:
        require(k.dtype == torch.int32 and k.shape == (rows,), "an int32 k for each row")
        require(k.min() >= 1 and k.max() <= min(1024, width), "k from 1 to 1024")
        rising[rising < rising.gather(1, width - k.long()[:, None])] = -torch.inf
    if p is not None:
        require(p.dtype == logits.dtype and p.shape == (rows,), "a p like the logits for each row")
        require(p.min() >= 0 and p.max() <= 1, "p from 0 to 1")
        dropped = rising.softmax(-1).cumsum(-1) <= 1 - p.float()[:, None]
        dropped[:, -1] = False
        rising[dropped] = -torch.inf
    return rising.scatter(1, order, rising).to(logits.dtype)
