"""Attention on A2 and A3: one operator for prompts, chunks and decodes, in any mixture."""

import torch
import torch_npu
from torch import Tensor

from ferrule.backend import AttentionSpec, Shape, Step
from ferrule_ascend.norm import refuse_norm
from ferrule_ascend.paged import PagedAttention, causal_mask


def within_limits(shape: Shape) -> bool:
    """Whether the operator takes a step of this shape."""
    return shape.requests <= 4096 and shape.context <= 262144


def host_lengths(step: Step) -> dict[str, list[int]]:
    """The operator's arguments that come from the host, and that a graph therefore freezes."""
    return {
        "actual_seq_lengths": step.host.query_starts[1:].tolist(),
        "actual_seq_lengths_kv": step.host.lengths.tolist(),
    }


class AscendAttention(PagedAttention):
    """The cache has the reference's layout, so the reference can take over for a step."""

    @classmethod
    def refuses(cls, spec: AttentionSpec) -> str | None:
        if spec.dtype not in (torch.bfloat16, torch.float16):
            return "needs bfloat16 or float16"
        if spec.head_size not in (64, 128, 192):
            return "needs a head size of 64, 128 or 192"
        if spec.heads > 256 or spec.heads > 64 * spec.kv_heads:
            return "needs at most 256 heads, and at most 64 to each KV head"
        return refuse_norm(spec.qk_norm)

    def allocate(self, num_blocks: int) -> tuple[Tensor, ...]:
        """Zeroed, since a kernel that reads whole tiles may multiply a masked slot by zero."""
        spec, device = self.spec, self.platform.device
        shape = (num_blocks, self.block_size, spec.kv_heads, spec.head_size)
        return tuple(torch.zeros(shape, dtype=spec.dtype, device=device) for _ in range(2))

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """In float32: the operator wants one dtype, and a 16-bit table would lose accuracy."""
        wide = (x.float().flatten(1) for x in (q, k))
        new_q, new_k = torch_npu.npu_mrope(positions, *wide, self.rope, self.spec.head_size)
        return new_q.to(q.dtype).view(q.shape), new_k.to(k.dtype).view(k.shape)

    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        torch_npu.npu_scatter_pa_kv_cache(k, v.contiguous(), *self.cache, slots, cache_mode="Norm")

    def attend(self, q: Tensor, step: Step) -> Tensor:
        if not within_limits(step.shape):
            return super().attend(q, step)
        out, _ = torch_npu.npu_fused_infer_attention_score(
            q,
            *(cache.flatten(2) for cache in self.cache),
            input_layout="TND",
            num_heads=self.spec.heads,
            num_key_value_heads=self.spec.kv_heads,
            scale=self.spec.scale,
            block_table=step.block_table,
            block_size=self.block_size,
            sparse_mode=3,  # causal, with the last query at the last key
            atten_mask=causal_mask(1, torch.int8, q.device),
            **host_lengths(step),
        )
        return out
