"""Latent attention on A2 and A3, absorbed in every kind of step."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import Ints, LatentAttention, LatentSpec, Layout, Shape, Step
from ferrule_ascend.fused import Fused, Lengths, causal
from ferrule_ascend.norm import refuse_norm

_MAX_QUERIES = 16


class AscendLatent(Fused[LatentSpec], LatentAttention):
    """The operator takes few queries of a request, so prompts are shown to it in pieces.

    Each piece is a request with its owner's blocks, and the plan lists the owners.
    """

    @classmethod
    def refuses(cls, spec: LatentSpec) -> str | None:
        if spec.dtype not in (torch.bfloat16, torch.float16):
            return "needs bfloat16 or float16"
        if (spec.latent_size, spec.rope_size) != (512, 64):
            return "needs a latent of 512, and RoPE over 64"
        if spec.heads > 128:
            return "needs at most 128 heads"
        return refuse_norm(spec.norm)

    def num_requests(self, shape: Shape) -> int:
        """The most pieces that such a step can need. A graph fixes it, so all have that many."""
        return shape.requests + (shape.tokens - shape.requests) // _MAX_QUERIES

    plan_size = num_requests

    def plan(self, shape: Shape, host: Layout[Ints], out: Ints) -> None:
        out[:] = host.query_starts.searchsorted(self._ends(shape, host)) - 1

    def lengths(self, step: Step) -> Lengths:
        ends = self._ends(step.shape, step.host)
        return ends.tolist(), (step.host.positions[ends - 1] + 1).tolist()

    def attend(self, q_latent: Tensor, q_rope: Tensor, step: Step) -> Tensor:
        if not self.takes(step.shape):
            return super().attend(q_latent, q_rope, step)
        (latents, turned), heads = self.cache, self.spec.heads
        if spare := (1 << (heads - 1).bit_length()) - heads:  # it wants a power of two
            q_latent, q_rope = (F.pad(x, (0, 0, 0, spare)) for x in (q_latent, q_rope))
        arguments = {"block_table": step.block_table}
        if step.shape.tokens > step.shape.requests:  # lone queries must come with no mask
            table = step.block_table.index_select(0, step.plan)
            arguments = {"block_table": table, **causal(latents.device)}
        rope = {"query_rope": q_rope, "key_rope": turned.flatten(2)}
        mixed = self.fused(q_latent, latents, latents, step, **rope, **arguments)
        return mixed[:, :heads]

    def _ends(self, shape: Shape, host: Layout[Ints]) -> Ints:
        """Of the pieces. The cuts that are needed come first, and any others make up the number."""
        to_go = host.query_starts[1:].repeat(np.diff(host.query_starts)) - np.arange(shape.tokens)
        needless = (to_go - 1) % _MAX_QUERIES > 0
        lasts = needless.argsort(kind="stable")[: self.num_requests(shape)]
        return np.sort(lasts + 1).astype(np.int32)
