"""Multi-head latent attention, which caches one compressed vector for each token."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend.cached import Paged
from ferrule.backend.kernel import Spec
from ferrule.backend.norm import NormSpec
from ferrule.backend.step import Step
from ferrule.protocol import Reach


@dataclass(frozen=True, kw_only=True)
class LatentSpec(Spec):
    """`up` expands a token's normed latent to a key and then a value for each head.

    Each of its keys goes on with the same `rope_size` elements, which alone are turned by RoPE.
    """

    heads: int
    latent_size: int
    key_size: int
    rope_size: int
    value_size: int
    scale: float
    norm: NormSpec

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        rows = self.heads * (self.key_size + self.value_size)
        return {"norm_weight": (self.latent_size,), "up": (rows, self.latent_size)}


class LatentAttention(Paged[LatentSpec]):
    """The reference absorbs `up` into the queries and the output, and so never expands a token."""

    norm_weight: Tensor
    up: Tensor

    def allocate(self, num_blocks: int) -> tuple[Tensor, ...]:
        """Latents, and the turned parts of the keys."""
        spec, device = self.spec, self.platform.device
        return tuple(
            torch.empty(num_blocks, self.block_size, 1, size, dtype=spec.dtype, device=device)
            for size in (spec.latent_size, spec.rope_size)
        )

    def __call__(self, q: Tensor, kv: Tensor, step: Step) -> Tensor:
        """[tokens, heads * (key_size + rope_size)] and [tokens, latent_size + rope_size] to
        [tokens, heads * value_size]. Either may be some columns of a wider tensor.

        Unless `step.shape.decode`, a request may read what another writes in this very call.
        """
        spec = self.spec
        q, q_rope = q.unflatten(1, (spec.heads, -1)).split([spec.key_size, spec.rope_size], dim=2)
        latent, k_rope = kv[:, None].split([spec.latent_size, spec.rope_size], dim=2)
        q_rope, k_rope = self.rotate(q_rope, k_rope, step.positions)
        self.write(self.norm(latent, self.norm_weight, spec.norm), k_rope, step.slots)
        up = self.up.unflatten(0, (spec.heads, -1))
        to_key, to_value = up.split([spec.key_size, spec.value_size], dim=1)
        mixed = self.attend(torch.einsum("thk,hkl->thl", q, to_key), q_rope, step)
        return torch.einsum("thl,hvl->thv", mixed, to_value).flatten(1).contiguous()

    def norm(self, x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
        return F.rms_norm(x, [spec.width], weight, spec.eps)

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE on [tokens, heads or 1, rope_size]. Element i is paired with i + rope_size / 2."""
        return self._turn(q, positions), self._turn(k, positions)

    def write(self, latent: Tensor, k_rope: Tensor, slots: Tensor) -> None:
        for cache, new in zip(self.cache, (latent, k_rope), strict=True):
            cache.flatten(0, 1)[slots] = new

    def attend(self, q_latent: Tensor, q_rope: Tensor, step: Step) -> Tensor:
        """Each head's mean of the cached latents: [tokens, heads, latent_size]."""
        q, out = torch.cat([q_latent, q_rope], dim=2), torch.empty_like(q_latent)
        for tokens, slots, visible in self._batches(step, Reach()):
            k = torch.cat([self._gather(cache.flatten(0, 1), slots) for cache in self.cache], dim=3)
            mixed = F.scaled_dot_product_attention(
                self._gather(q, tokens), k, k, visible, scale=self.spec.scale, enable_gqa=True
            )
            out[tokens] = mixed[..., : self.spec.latent_size].transpose(1, 2)
        return out
