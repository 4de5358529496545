"""The choice of experts, the sorting of rows by expert, and the grouped product."""

import torch
from torch import Tensor

from ..memory import place
from .limits import CHIP, reference, require, require_one_dtype, require_unset
from .quantised import scaled_dtype, unpacked, widened


@reference("npu::npu_moe_gating_top_k_softmax", "A2", "A3")
def gating_top_k_softmax(x: Tensor, k: int, **rest: object) -> tuple[Tensor, Tensor]:
    require_unset(rest)
    _check_logits(x)
    require(0 < k <= min(x.shape[1], 1024), "k from 1 to 1024, within the experts")
    weights, ids = x.float().softmax(dim=1).topk(k)
    return weights.to(x.dtype), ids.int()


@reference("npu::npu_moe_gating_top_k", "A2", "A3")
def gating_top_k(
    x: Tensor,
    k: int,
    bias: Tensor | None,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
    **rest: object,
) -> tuple[Tensor, Tensor]:
    require_unset(rest)
    require(not out_flag, "out_flag unset, to be modelled")
    _check_logits(x)
    size, left = divmod(x.shape[1], group_count)
    require(size > 2 and not left, "equal groups of more than 2 experts")
    require(-(-size // 32) * 32 * group_count <= 2048, "at most 2048 experts, in groups of 32s")
    require(1 <= k_group <= group_count and 1 <= k <= size * k_group, "k within the kept groups")
    require(renorm == 0 and {norm_type, group_select_mode} <= {0, 1}, "a documented mode")
    ranks = scores = x.float().sigmoid() if norm_type else x.float().softmax(dim=1)
    if bias is not None:
        require((bias.dtype, bias.shape) == (x.dtype, x.shape[1:]), "a bias like a row of x")
        ranks = scores + bias
    worth = ranks.unflatten(1, (-1, size)).topk(1 + group_select_mode).values.sum(dim=2)
    standing = worth.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    ranks = ranks.where(standing.repeat_interleave(size, dim=1) < k_group, -torch.inf)
    ids = ranks.argsort(dim=1, descending=True, stable=True)[:, :k]
    weights = scores.gather(1, ids)
    if norm_type:
        weights /= weights.sum(dim=1, keepdim=True) + eps
    return (weights * routed_scaling_factor).to(x.dtype), ids.int()


def _check_logits(x: Tensor) -> None:
    require(x.dim() == 2 and place(x) == "ND", "2-D logits in ND")
    require(x.isfinite().all(), "finite logits, to be modelled")


@reference("npu::npu_moe_init_routing_v2", "A2", "A3", "310P")
def init_routing(
    x: Tensor,
    expert_idx: Tensor,
    active_num: int,
    expert_num: int,
    active_expert_range: list[int],
    expert_tokens_num_flag: bool,
    expert_tokens_num_type: int,
    drop_pad_mode: int,
    quant_mode: int,
    row_idx_type: int,
    **rest: object,
) -> tuple[Tensor, Tensor, Tensor]:
    require_unset(rest)
    modes = expert_tokens_num_flag, expert_tokens_num_type, drop_pad_mode, quant_mode, row_idx_type
    require(modes == (True, 0, 0, -1, 0), "plain rows and cumulative counts, to be modelled")
    whole = active_num in (-1, 0, expert_idx.numel()) and active_expert_range in (
        [],
        [0, expert_num],
    )
    require(whole, "every row and every expert, to be modelled")
    require(x.dim() == expert_idx.dim() == 2 and len(x) == len(expert_idx), "ids for each row")
    require(expert_idx.dtype == torch.int32, "int32 ids")
    require(0 < expert_num <= 10240, "at most 10240 experts")
    require(expert_idx.min() >= 0 and expert_idx.max() < expert_num, "ids of experts")
    order = expert_idx.flatten().argsort(stable=True)
    ends = expert_idx.flatten().bincount(minlength=expert_num).cumsum(0)
    rows = x[order // expert_idx.shape[1]]
    return rows, order.argsort().int(), ends.int() if CHIP == "310P" else ends


@reference("npu::npu_grouped_matmul", "A2", "A3", "310P")
def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None,
    scale: list[Tensor] | None,
    per_token_scale: list[Tensor] | None,
    antiquant_scale: list[Tensor] | None,
    antiquant_offset: list[Tensor] | None,
    group_list: Tensor,
    split_item: int,
    group_type: int,
    group_list_type: int,
    act_type: int,
    output_dtype: object,
    **rest: object,
) -> Tensor:
    require_unset(rest)
    require(not bias, "no bias, since a 1-D one cannot serve several experts")
    modes = len(x), len(weight), group_type, group_list_type, act_type
    require(modes == (1, 1, 0, 0, 0), "one plain product by cumulative rows, to be modelled")
    require(split_item in (2, 3), "split_item of 2 or 3")
    (rows,), (matrices,) = x, weight
    require(rows.dim() == 2 and rows.is_contiguous(), "2-D rows that are not transposed")
    require(matrices.dim() == 3 and len(matrices) <= 1024, "a 3-D weight of at most 1024 groups")
    require(matrices.is_contiguous() or matrices.mT.is_contiguous(), "a weight or its transpose")
    require(max(rows.shape[1], *matrices.stride()[1:]) < 65536, "last dimensions under 65536")
    if CHIP == "310P":
        require(rows.dtype == matrices.dtype == torch.float16, "float16")
        require(matrices.shape[2] % 16 == 0, "outputs of a multiple of 16")
    require(place(group_list) == "ND" and group_list.dtype == torch.int64, "int64 ends on device")
    require(group_list.shape == matrices.shape[:1], "an end for each group")
    counts = group_list.diff(prepend=group_list.new_zeros(1))
    require(counts.min() >= 0 and counts.sum() == len(rows), "ends that rise to the last row")

    dtype = rows.dtype
    if scale and per_token_scale and not (antiquant_scale or antiquant_offset):
        (scales,), (row_scales,) = scale, per_token_scale
        dtype = scaled_dtype(rows, matrices, row_scales, output_dtype)
        wanted = torch.float32 if dtype == torch.float16 else torch.bfloat16
        require(scales.dtype == wanted, "float32 scales for float16, and bfloat16 for bfloat16")
        require(scales.shape == matrices.shape[::2], "a scale for each output of each group")
        rows, matrices = rows * row_scales[:, None], matrices * scales[:, None].float()
    else:
        require(not (scale or per_token_scale or output_dtype), "a mode that is modelled")
        require(bool(antiquant_scale) == bool(antiquant_offset), "both scales and offsets")
        if antiquant_scale and antiquant_offset:
            matrices = _widened_groups(matrices, antiquant_scale[0], antiquant_offset[0], dtype)
        else:
            require_one_dtype(rows, matrices)
    groups = zip(rows.split(counts.tolist()), matrices, strict=True)
    return torch.cat([group.float() @ matrix.float() for group, matrix in groups]).to(dtype)


def _widened_groups(weight: Tensor, scales: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    codes = unpacked(weight)
    require(scales.is_contiguous() and offsets.is_contiguous(), "contiguous scales, to be modelled")
    if scales.dim() == 2:
        scales, offsets = scales[:, None], offsets[:, None]
    else:
        require(weight.dtype == torch.int32, "int4, for scales by groups of inputs")
    group, left = divmod(codes.shape[1], scales.shape[1])
    require(not left, "equal groups of inputs")
    require(scales.shape[::2] == codes.shape[::2], "scales for each output of each matrix")
    return widened(codes, scales, offsets, group, dtype)


@reference("npu::npu_moe_token_unpermute", "A2", "A3")
def token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor,
    padded_mode: bool,
    **rest: object,
) -> Tensor:
    require_unset(rest)
    require(not padded_mode and probs is not None, "probs and no padding, to be modelled")
    require(permuted_tokens.dim() == probs.dim() == 2, "2-D rows and probs")
    require(probs.numel() == len(permuted_tokens), "a prob for each row")
    require(probs.shape[1] <= 512, "at most 512 rows to a token")
    every_row = torch.arange(len(permuted_tokens), dtype=torch.int32)
    require(sorted_indices.dtype == torch.int32, "int32 indices")
    require(torch.equal(sorted_indices.sort().values, every_row), "each row's index once")
    by_token = permuted_tokens[sorted_indices].unflatten(0, probs.shape).float()
    return (by_token * probs[..., None]).sum(dim=1).to(permuted_tokens.dtype)
