"""Causal attention over a paged KV cache."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend.kernel import Kernel, Spec
from ferrule.backend.norm import NormSpec
from ferrule.backend.step import Ints, Layout, Shape, Step


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(Spec):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    qk_norm: NormSpec | None = None
    """Over each head of the queries and keys, before RoPE."""
    window: int | None = None
    """A token sees this many: itself and those just before it."""

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("q_norm", "k_norm") if self.qk_norm else (), (self.head_size,))


class AttentionBackend(Kernel[AttentionSpec]):
    """One layer's attention, and its part of the cache.

    Layers that share a block table are served by one class, which owns the cache's layout.
    """

    block_size: ClassVar[int] = 16
    capturable = False

    rope: Tensor
    """float32 [positions, head_size]: cosines, then sines. All layers share it."""
    q_norm: Tensor
    k_norm: Tensor

    @property
    def block_bytes(self) -> int:
        """What one block takes in this layer."""
        spec = self.spec
        return 2 * self.block_size * spec.kv_heads * spec.head_size * spec.dtype.itemsize

    def allocate(self, num_blocks: int) -> None:
        """Makes the cache. A slot holds garbage, perhaps NaN, until a token is written to it."""
        spec = self.spec
        shape = (2, num_blocks, self.block_size, spec.kv_heads, spec.head_size)
        self.keys, self.values = torch.empty(shape, dtype=spec.dtype, device=self.platform.device)

    def plan_size(self, shape: Shape) -> int:
        """How many integers `plan` writes for a step of this shape."""
        return 0

    def plan(self, shape: Shape, host: Layout[Ints], out: Ints) -> None:
        """Works out what all layers need, once a step. It reaches the device as `step.plan`."""

    def __call__(self, qkv: Tensor, step: Step) -> Tensor:
        """[tokens, (heads + 2 * kv_heads) * head_size] to [tokens, heads * head_size].

        Unless `step.shape.decode`, a request may read what another writes in this very call.
        """
        spec = self.spec
        heads = qkv.unflatten(1, (-1, spec.head_size))
        q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if spec.qk_norm:
            q, k = self.norm(q, self.q_norm, spec.qk_norm), self.norm(k, self.k_norm, spec.qk_norm)
        q, k = self.rotate(q, k, step.positions)
        self.write(k, v, step.slots)
        return self.attend(q, step).flatten(1)

    def norm(self, x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
        return F.rms_norm(x, [spec.width], weight, spec.eps)

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE on [tokens, heads, head_size]. Element i is paired with i + head_size / 2."""
        cos, sin = self.rope.index_select(0, positions)[:, None].chunk(2, dim=-1)
        a, b = torch.cat([q, k], dim=1).chunk(2, dim=-1)
        turned = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(q.dtype)
        return turned[:, : self.spec.heads], turned[:, self.spec.heads :]

    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        self.keys.flatten(0, 1)[slots] = k
        self.values.flatten(0, 1)[slots] = v

    def attend(self, q: Tensor, step: Step) -> Tensor:
        """Each request's queries against its cached tokens, which include the new ones."""
        if (key := ("batches", self.spec.window)) not in step.memo:
            step.memo[key] = [self._batch(step.host, requests) for requests in _alike(step.host)]
        out = torch.empty_like(q)
        for tokens, slots, visible in step.memo[key]:
            k, v = (_gather(cache.flatten(0, 1), slots) for cache in (self.keys, self.values))
            out[tokens] = F.scaled_dot_product_attention(
                _gather(q, tokens), k, v, visible, scale=self.spec.scale, enable_gqa=True
            ).transpose(1, 2)
        return out

    def _batch(self, host: Layout[Ints], requests: list[int]) -> list[Tensor]:
        """For each request: its tokens, its keys' slots, and which keys each token sees."""
        first = requests[0]
        count = host.query_starts[first + 1] - host.query_starts[first]
        tokens = host.query_starts[requests, None] + np.arange(count)
        keys, positions = np.arange(host.lengths[requests].max()), host.positions[tokens][..., None]
        visible = (keys <= positions) & (keys > positions - (self.spec.window or len(keys)))
        # A shorter request repeats its last key, since a mask would not cancel NaN beyond it.
        index, offset = np.divmod(np.minimum(keys, positions[:, -1]), self.block_size)
        blocks = host.block_table[np.array(requests)[:, None], index]
        arrays = tokens, blocks * self.block_size + offset, visible[:, None]
        return [torch.from_numpy(array).to(self.platform.device) for array in arrays]


def _gather(x: Tensor, rows: Tensor) -> Tensor:
    """[requests, n] rows of [*, heads, size], as [requests, heads, n, size]."""
    return x.index_select(0, rows.flatten()).view(*rows.shape, *x.shape[1:]).transpose(1, 2)


def _alike(host: Layout[Ints]) -> Iterable[list[int]]:
    """Requests that can be one batch: as many new tokens, and lengths within a factor of two."""
    groups, counts = defaultdict(list), np.diff(host.query_starts).tolist()
    for request, length in enumerate(host.lengths.tolist()):
        groups[counts[request], length.bit_length()].append(request)
    return groups.values()
