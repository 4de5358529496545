"""Attention to an int8 cache on A2 and A3."""

import numpy as np
import torch
import torch_npu
from torch import Tensor

from ferrule.backend import AttentionSpec, Ints, Layout, Shape, Step, Weights
from ferrule_ascend.attention import AscendAttention
from ferrule_ascend.fused import Arguments, causal
from ferrule_ascend.graphs import AclGraphs


class Int8Attention(AscendAttention):
    """The operator reads paged int8 only for requests of one query.

    So in a step that may have a graph, each token is a request with its owner's blocks, and the
    plan lists the owners. In a larger step, prompts attend to a 16-bit copy of their blocks.
    """

    handles = frozenset({"qk_norm", "late_norm", "int8_cache"})

    short_scales: Tensor

    @classmethod
    def refuses(cls, spec: AttentionSpec) -> str | None:
        return super().refuses(spec) if spec.cache_codes else "needs an int8 cache"

    def pack(self, weights: Weights) -> Weights:
        """The operator reads with 16-bit scales, so the cache is written with those very values."""
        dtype = self.spec.dtype
        scales = weights["cache_scales"].clamp(min=torch.finfo(dtype).tiny).to(dtype)
        return weights | {"cache_scales": scales.float(), "short_scales": scales}

    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        k, v = (
            torch_npu.npu_quantize(x.flatten(1), scales.flatten(), None, torch.qint8).view(x.shape)
            for x, scales in zip((k, v), self.cache_scales, strict=True)
        )
        super().write(k, v, slots)

    def plan_size(self, shape: Shape) -> int:
        return shape.tokens

    def plan(self, shape: Shape, host: Layout[Ints], out: Ints) -> None:
        out[:] = np.arange(shape.requests).repeat(np.diff(host.query_starts))

    def host_arguments(self, step: Step) -> Arguments:
        return {"actual_seq_kvlen": (step.host.positions[: _num_lone(step)] + 1).tolist()}

    def attend_to(self, table: Tensor, q: Tensor, step: Step) -> Tensor:
        if step.shape.decode:
            return self._lone(q, table, step)
        if (lone := _num_lone(step)) == len(q):
            return self._lone(q, table.index_select(0, step.plan), step)
        decodes = [self._lone(q[:lone], table[:lone], step)] if lone else []
        return torch.cat([*decodes, self._prompts(q[lone:], lone, step)])

    def _lone(self, q: Tensor, table: Tensor, step: Step) -> Tensor:
        (keys, values), scales = self.cache, self.short_scales.split(1)
        arguments = {"dequant_scale_key": scales[0], "dequant_scale_value": scales[1]}
        return self.fused(q[:, None], keys, values, step, block_table=table, **arguments)[:, 0]

    def _prompts(self, q: Tensor, first: int, step: Step) -> Tensor:
        if Int8Attention not in step.memo:
            step.memo[Int8Attention] = self._lay_out(step.host, first)
        blocks, arguments = step.memo[Int8Attention]
        keys, values = (
            cache.index_select(0, blocks) * scales
            for cache, scales in zip(self.cache, self.short_scales, strict=True)
        )
        return self.fused(q, keys, values, step, **arguments)

    def _lay_out(self, host: Layout[Ints], first: int) -> tuple[Tensor, Arguments]:
        """The blocks that the requests from `first` on read, and the arguments for their copy."""
        device, lengths = self.platform.device, host.lengths[first:]
        table = host.block_table[first:]
        used = np.arange(table.shape[1]) * self.block_size < lengths[:, None]
        blocks, places = np.unique(table * used, return_inverse=True)
        return torch.from_numpy(blocks).to(device), causal(device) | {
            "block_table": torch.from_numpy(places).view(table.shape).int().to(device),
            "actual_seq_qlen": (host.query_starts[first + 1 :] - first).tolist(),
            "actual_seq_kvlen": lengths.tolist(),
        }


def _num_lone(step: Step) -> int:
    """How many of the first tokens are shown as requests of their own."""
    if step.shape.tokens <= AclGraphs.max_tokens:
        return step.shape.tokens
    return int((step.host.query_starts[1:] == np.arange(step.shape.requests) + 1).sum())
