"""Causal attention over a paged KV cache."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend.cached import Paged
from ferrule.backend.formats import decode, encode
from ferrule.backend.kernel import Spec
from ferrule.backend.norm import NormSpec
from ferrule.backend.step import Step
from ferrule.protocol import Reach


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Spec):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qk_norm: NormSpec | None = None
    """Over each head of the queries and keys, before RoPE."""
    late_norm: bool = False
    """The norm comes after RoPE instead."""
    window: int | None = None
    """A token sees this many: itself and those just before it."""
    chunk: int | None = None
    """Or it sees back to the last position that is a multiple of this."""
    soft_cap: float | None = None
    """A scaled score s becomes cap * tanh(s / cap)."""
    sinks: bool = False
    """Each head's softmax has one more score, a weight, which stands for no value."""
    cache_codes: Literal["fp8", "int8"] | None = None
    """The cache has these codes for x / `cache_scales`. As a feature it is fp8_cache or int8_cache.

    A kernel may attend to a step's own keys and values as they were before that.
    """

    float32_weights = frozenset({"cache_scales"})

    @property
    def features(self) -> set[str]:
        names = {"cache_codes": f"{self.cache_codes}_cache"}
        return {names.get(name, name) for name in super().features}

    @property
    def cache_dtype(self) -> torch.dtype:
        return {None: self.dtype, "fp8": torch.uint8, "int8": torch.int8}[self.cache_codes]

    @property
    def reach(self) -> Reach:
        return Reach(self.window, self.chunk)

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        if self.qk_norm:
            shapes |= dict.fromkeys(("q_norm", "k_norm"), (self.head_size,))
        if self.sinks:
            shapes["sinks"] = (self.heads,)
        if self.cache_codes:
            shapes["cache_scales"] = (2, self.kv_heads, self.head_size)  # of keys, and of values
        return shapes


class AttentionBackend(Paged[AttentionSpec]):
    """One layer's attention. The blocks that none of a request's new tokens see are not its own."""

    q_norm: Tensor
    k_norm: Tensor
    sinks: Tensor
    cache_scales: Tensor

    def allocate(self, num_blocks: int) -> tuple[Tensor, ...]:
        """Keys, and values."""
        spec = self.spec
        shape = (2, num_blocks, self.block_size, spec.kv_heads, spec.head_size)
        return torch.empty(shape, dtype=spec.cache_dtype, device=self.platform.device).unbind()

    def __call__(self, qkv: Tensor, step: Step) -> Tensor:
        """[tokens, (heads + 2 * kv_heads) * head_size] to [tokens, heads * head_size].

        Unless `step.shape.decode`, a request may read what another writes in this very call.
        """
        spec = self.spec
        heads = qkv.unflatten(1, (-1, spec.head_size))
        q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if spec.late_norm:
            q, k = self._normed(*self.rotate(q, k, step.positions))
        else:
            q, k = self.rotate(*self._normed(q, k), step.positions)
        self.write(k, v, step.slots)
        return self.attend(q, step).flatten(1)

    def norm(self, x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
        return F.rms_norm(x, [spec.width], weight, spec.eps)

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE on [tokens, heads, head_size]. Element i is paired with i + head_size / 2."""
        turned = self._turn(torch.cat([q, k], dim=1), positions)
        return turned[:, : self.spec.heads], turned[:, self.spec.heads :]

    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        if codes := self.spec.cache_codes:
            k, v = encode(torch.stack([k, v]) / self.cache_scales[:, None], codes)
        for cache, new in zip(self.cache, (k, v), strict=True):
            cache.flatten(0, 1)[slots] = new

    def attend(self, q: Tensor, step: Step) -> Tensor:
        """Each request's queries against its cached tokens, which include the new ones."""
        out = torch.empty_like(q)
        for tokens, slots, visible in self._batches(step, self.spec.reach):
            k, v = (self._gather(cache.flatten(0, 1), slots) for cache in self.cache)
            if codes := self.spec.cache_codes:
                scales = self.cache_scales[:, None, :, None]
                k, v = (decode(torch.stack([k, v]), codes) * scales).to(q.dtype)
            out[tokens] = self._mix(self._gather(q, tokens), k, v, visible).transpose(1, 2)
        return out

    def _normed(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if (spec := self.spec.qk_norm) is None:
            return q, k
        return self.norm(q, self.q_norm, spec), self.norm(k, self.k_norm, spec)

    def _mix(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
        spec = self.spec
        if not (spec.soft_cap or spec.sinks):
            return F.scaled_dot_product_attention(
                q, k, v, visible, scale=spec.scale, enable_gqa=True
            )
        k, v = (x.repeat_interleave(spec.heads // spec.kv_heads, dim=1).float() for x in (k, v))
        scores = q.float() @ k.mT * spec.scale
        if spec.soft_cap:
            scores = (scores / spec.soft_cap).tanh_().mul_(spec.soft_cap)
        total = scores.masked_fill_(~visible, -torch.inf).logsumexp(dim=-1, keepdim=True)
        if spec.sinks:
            total = torch.logaddexp(total, self.sinks.float()[:, None, None])
        return (scores.sub_(total).exp_() @ v).to(q.dtype)
