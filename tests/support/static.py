"""Slow kernels that read only the step's device tensors, so that a graph can replay them."""

import numpy as np
import torch

from ferrule.backend import AttentionBackend, Experts, LatentAttention, Recurrent


class ByToken:
    capturable = True

    def plan_size(self, shape):
        return shape.tokens

    def plan(self, shape, host, out):
        """The request that each token belongs to."""
        out[:] = np.arange(shape.requests).repeat(np.diff(host.query_starts))


class Poisoned(ByToken):
    def allocate(self, num_blocks):
        parts = super().allocate(num_blocks)
        return tuple(x.fill_(torch.nan if x.is_floating_point() else 127) for x in parts)

    def past(self, step, window=None, chunk=None):
        """What each token sees, and each part of the cache as [tokens, context, heads, size]."""
        blocks = step.block_table[step.plan]
        places, now = torch.arange(blocks.shape[1] * self.block_size), step.positions[:, None]
        visible = (places <= now) & (now - places < (window or len(places)))
        if chunk:
            visible &= places // chunk == now // chunk
        return visible, [
            c[blocks].flatten(1, 2).where(visible[..., None, None], 0) for c in self.cache
        ]


class StaticAttention(Poisoned, AttentionBackend):
    handles = frozenset(
        {"qk_norm", "late_norm", "window", "chunk", "soft_cap", "sinks", "int8_cache"}
    )

    def attend(self, q, step):
        spec = self.spec
        visible, (k, v) = self.past(step, spec.window, spec.chunk)
        if spec.cache_codes:
            k, v = k * self.cache_scales[0], v * self.cache_scales[1]
        scores = (
            torch.einsum("thgd,tchd->thgc", q.unflatten(1, (spec.kv_heads, -1)), k) * spec.scale
        )
        if spec.soft_cap:
            scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
        scores = scores.where(visible[:, None, None], -torch.inf)
        if spec.sinks:
            sinks = self.sinks.view(spec.kv_heads, -1, 1).expand(len(q), -1, -1, -1)
            scores = torch.cat([scores, sinks], dim=-1)
        weights = scores.softmax(-1)[..., : k.shape[1]]
        return torch.einsum("thgc,tchd->thgd", weights, v).flatten(1, 2)


class StaticLatent(Poisoned, LatentAttention):
    def attend(self, q_latent, q_rope, step):
        visible, parts = self.past(step)
        latent, rope = (part[:, :, 0].float() for part in parts)
        scores = q_latent.float() @ latent.mT + q_rope.float() @ rope.mT
        weights = (scores * self.spec.scale).where(visible[:, None], -torch.inf).softmax(-1)
        return (weights @ latent).to(q_latent.dtype)


class StaticRecurrent(ByToken, Recurrent):
    handles = frozenset({"conv_bias", "delta", "norm"})

    def __call__(self, x, step):
        sources, targets = step.block_table[step.plan].chunk(2, dim=1)
        begins = step.query_starts[step.plan] == torch.arange(len(x))
        out = []
        for t in range(len(x)):
            state = self.blocks[sources[t].where(begins[t], targets[t])]
            state = state.where(step.positions[t] > 0, 0)
            out.append(self.advance(x[t : t + 1].float(), state.view(-1)[: self.state_size]))
            self.blocks[targets[t]] = state
        return torch.cat(out).to(x.dtype)


class StaticExperts(Experts):
    handles = frozenset({"weights_input", "bias", "clamp", "scale"})
    capturable = True

    def __call__(self, x, ids, weights, residual):
        spec, ones = self.spec, torch.ones_like(weights)
        before, after = (weights, ones) if spec.weights_input else (ones, weights)
        inputs = (x[:, None] * before[..., None]).to(x.dtype)
        y = torch.einsum("tkw,tknw->tkn", inputs, self.gate_up[ids])
        hidden = self.gate(y + self.gate_up_bias[ids] if spec.bias else y)
        y = torch.einsum("tki,tkwi->tkw", hidden, self.down[ids])
        y = y + self.down_bias[ids] if spec.bias else y
        return residual.add_((y * after[..., None]).sum(1), alpha=spec.scale)


KERNELS = StaticAttention, StaticLatent, StaticRecurrent, StaticExperts
