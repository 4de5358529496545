"""The paged cache of A2 and A3, and the one operator that attends to it, in any kind of step."""

from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ferrule.backend import Shape, Step
from ferrule_ascend.paged import AscendPaged, S, causal_mask

Lengths = tuple[list[int], list[int]]
"""For each request that the operator is shown: where its queries end, and how many keys it has."""
Arguments = dict[str, Any]

_MAX_NUMBERS = 2**31 - 1


def within_limits(shape: Shape) -> bool:
    """Whether the operator takes a step of this shape."""
    return shape.requests <= 4096 and shape.context <= 262144


def causal(device: torch.device) -> Arguments:
    """With the last query at the last key."""
    return {"sparse_mode": 3, "atten_mask": causal_mask(1, torch.int8, device)}


def updates_after(step: Step) -> Callable[[Step], Arguments]:
    """Once a model has run this step: what gives its arguments that a graph would freeze."""
    kernel, _ = step.memo[Fused]
    return kernel.host_arguments


class Fused(AscendPaged[S]):
    """The cache has the reference's layout, so the reference can take over for a step."""

    @property
    def max_blocks(self) -> int:
        return _MAX_NUMBERS // self.allocate(1)[0].numel()

    def allocate(self, num_blocks: int) -> tuple[Tensor, ...]:
        """Zeroed, since a kernel that reads whole tiles may multiply a masked slot by zero."""
        blocks = [part[0] for part in super().allocate(1)]
        return tuple(block.new_zeros(num_blocks, *block.shape) for block in blocks)

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """In float32: the operator wants one dtype, and a 16-bit table would lose accuracy."""
        wide = (x.float().flatten(1) for x in (q, k))
        new_q, new_k = torch_npu.npu_mrope(positions, *wide, self.rope, q.shape[2])
        return new_q.to(q.dtype).view(q.shape), new_k.to(k.dtype).view(k.shape)

    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        new = k.contiguous(), v.contiguous()
        torch_npu.npu_scatter_pa_kv_cache(*new, *self.cache, slots, cache_mode="Norm")

    def num_requests(self, shape: Shape) -> int:
        """That the operator is shown. They need not be the step's own."""
        return shape.requests

    def lengths(self, step: Step) -> Lengths:
        """They are the same for every layer of a model."""
        return step.host.query_starts[1:].tolist(), step.host.lengths.tolist()

    def host_arguments(self, step: Step) -> Arguments:
        return dict(zip(("actual_seq_qlen", "actual_seq_kvlen"), self.lengths(step), strict=True))

    def takes(self, shape: Shape) -> bool:
        return within_limits(shape._replace(requests=self.num_requests(shape)))

    def fused(self, q: Tensor, k: Tensor, v: Tensor, step: Step, **arguments: Any) -> Tensor:
        if Fused not in step.memo:
            step.memo[Fused] = self, self.host_arguments(step)
        out, _ = torch_npu.npu_fused_infer_attention_score_v2(
            q.contiguous(),
            k.flatten(2),
            v.flatten(2),
            input_layout="TND" if q.dim() == 3 else "BSND",
            num_query_heads=q.shape[-2],
            num_key_value_heads=k.shape[2],
            block_size=self.block_size,
            softmax_scale=self.spec.scale,
            **step.memo[Fused][1] | arguments,
        )
        return out
