"""Attention on A2 and A3."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import AttentionBackend, AttentionSpec, Shape, Step
from ferrule_ascend.fused import Fused, Lengths, causal
from ferrule_ascend.norm import refuse_norm


class AscendAttention(Fused[AttentionSpec], AttentionBackend):
    handles = frozenset({"qk_norm", "late_norm", "sinks"})

    @classmethod
    def refuses(cls, spec: AttentionSpec) -> str | None:
        if spec.dtype not in (torch.bfloat16, torch.float16):
            return "needs bfloat16 or float16"
        if spec.sinks and spec.dtype != torch.bfloat16:
            return "needs bfloat16 for sinks"
        if spec.head_size not in (64, 128):
            return "needs a head size of 64 or 128"
        if spec.heads > 256 or spec.heads > 64 * spec.kv_heads:
            return "needs at most 256 heads, and at most 64 to each KV head"
        return refuse_norm(spec.qk_norm)

    def attend(self, q: Tensor, step: Step) -> Tensor:
        if not self.takes(step.shape):
            return super().attend(q, step)
        return self.attend_to(step.block_table, q, step)

    def attend_to(self, table: Tensor, q: Tensor, step: Step) -> Tensor:
        spec, (keys, values), arguments = self.spec, self.cache, causal(q.device)
        if spec.window:
            arguments |= {"sparse_mode": 4, "pre_tokens": spec.window - 1, "next_tokens": 0}
        if spec.sinks:
            arguments["learnable_sink"] = self.sinks
        return self.fused(q, keys, values, step, block_table=table, **arguments)


class WindowAttention(AscendAttention):
    """The operator ignores a window if all requests have one query, so a dummy brings two."""

    handles = AscendAttention.handles | {"window"}

    def num_requests(self, shape: Shape) -> int:
        return shape.requests + 1

    def lengths(self, step: Step) -> Lengths:
        ends, keys = super().lengths(step)
        return [*ends, ends[-1] + 2], [*keys, 2]

    def attend_to(self, table: Tensor, q: Tensor, step: Step) -> Tensor:
        table, q = F.pad(table, (0, 0, 0, 1)), F.pad(q, (0, 0, 0, 0, 0, 2))
        return super().attend_to(table, q, step)[:-2]
