"""Attention on 310P: the operators of NNAL's ATB library, over a float16 cache in NZ."""

import numpy as np
import torch
import torch_npu
from torch import Tensor

from ferrule.backend import AttentionBackend, AttentionSpec, Step
from ferrule_ascend.linear import TILE
from ferrule_ascend.norm import refuse_norm
from ferrule_ascend.paged import AscendPaged, causal_mask


class Attention310P(AscendPaged[AttentionSpec], AttentionBackend):
    handles = frozenset({"qk_norm", "late_norm"})

    @classmethod
    def refuses(cls, spec: AttentionSpec) -> str | None:
        if spec.dtype != torch.float16:
            return "needs float16"
        if spec.head_size % TILE or spec.head_size > 128:
            return "needs a head size that is a multiple of 16, up to 128"
        return refuse_norm(spec.qk_norm)

    def allocate(self, num_blocks: int) -> tuple[Tensor, ...]:
        """Zeroed, since the mask is added to the scores and would leave a NaN standing."""
        spec, device = self.spec, self.platform.device
        shape = (num_blocks, spec.kv_heads * spec.head_size // TILE, self.block_size, TILE)
        return tuple(
            torch_npu.empty_with_format(
                shape, dtype=spec.dtype, device=device, acl_format=torch_npu.Format.FRACTAL_NZ
            ).zero_()
            for _ in range(2)
        )

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        if self.spec.head_size not in (64, 128):
            return super().rotate(q, k, positions)
        halves = self.rope.index_select(0, positions)[:, None].chunk(2, dim=-1)
        cos, sin = (torch.cat([half, half], dim=-1) for half in halves)
        q, k = torch_npu.npu_apply_rotary_pos_emb(q.float(), k.float(), cos, sin, layout="TND")
        return q.half(), k.half()

    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        torch_npu._npu_reshape_and_cache(k, v, *self.cache, slots)

    def attend(self, q: Tensor, step: Step) -> Tensor:
        out = q.new_empty(q.shape)
        arguments = {
            "query": q,
            "key_cache": self.cache[0],
            "value_cache": self.cache[1],
            "num_heads": self.spec.heads,
            "num_kv_heads": self.spec.kv_heads,
            "scale_value": self.spec.scale,
            "block_table": step.block_table,
            "context_lens": step.lengths,
            "out": out,
        }
        if step.shape.decode:
            torch_npu._npu_paged_attention(**arguments)
        else:
            counts = torch.from_numpy(np.diff(step.host.query_starts))
            torch_npu._npu_paged_attention_splitfuse_v2(
                **arguments, seq_len=counts, mask=causal_mask(-10000, q.dtype, q.device)
            )
        return out
