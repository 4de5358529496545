"""What rig.py has for attention, for latent attention."""

import numpy as np
import torch

from ferrule.backend import LatentAttention, LatentSpec, NormSpec
from ferrule.protocol import Reach
from ferrule.testing.steps import reference_for
from ferrule_gpu.latent import GpuLatent
from tests.gpu import rig


def latent_spec(heads, latent=512, key=128, rope=64, value=128, dtype=torch.bfloat16):
    sizes = {"latent_size": latent, "key_size": key, "rope_size": rope, "value_size": value}
    norm = NormSpec(dtype=dtype, width=latent, eps=1e-6)
    return LatentSpec(dtype=dtype, heads=heads, **sizes, scale=(key + rope) ** -0.5, norm=norm)


PUBLISHED = {"deepseek-v2-lite": latent_spec(16), "deepseek-v3": latent_spec(128)}


class LatentPair(rig.AttentionPair):
    def __init__(self, spec, on, num_tokens):
        self.spec, self.size = spec, GpuLatent.block_size
        reference = reference_for(GpuLatent, LatentAttention)
        self.kernel, self.reference = rig.loaded_pair(LatentAttention, spec, on, reference)
        assert type(self.kernel) is GpuLatent
        self.free = np.random.default_rng(0).permutation(num_tokens // self.size).tolist()
        positions = torch.arange(num_tokens, device=rig.DEVICE)[:, None]
        angles = positions * rig.random(spec.rope_size // 2).float()
        for layer in self.kernel, self.reference:
            layer.rope = torch.cat([angles.cos(), angles.sin()], dim=1)
            layer.cache = tuple(part.fill_(torch.nan) for part in layer.allocate(len(self.free)))
        self.blocks, self.lengths, self.reach = {}, {}, Reach()

    def invent(self, lengths):
        """Gives new requests a past, without the steps that would have cached it."""
        for request, length in lengths.items():
            self.reserve(request, length)
            self.lengths[request] = length
        blocks = torch.tensor([block for request in lengths for block in self.blocks[request]])
        slots = (blocks[:, None] * self.size + torch.arange(self.size)).flatten().to(rig.DEVICE)
        spec = self.spec
        latents = rig.random(len(slots), spec.latent_size, dtype=spec.dtype)
        halves = rig.random(len(slots), 2, spec.rope_size // 2, dtype=spec.dtype)
        self.reference.write(latents[:, None].float(), halves.flatten(1)[:, None].float(), slots)
        self.kernel.cache[0][slots], self.kernel.cache[1][slots] = latents, halves.mT.flatten(1)

    def inputs(self, tokens):
        spec = self.spec
        widths = [spec.heads * (spec.key_size + spec.rope_size), spec.latent_size + spec.rope_size]
        return rig.random(tokens, sum(widths), dtype=spec.dtype).split(widths, dim=1)

    def error(self, counts, **options):
        step = self.step(counts, **options)
        q, kv = self.inputs(step.shape.tokens)
        return rig.error(self.kernel(q, kv, step), self.reference(q.float(), kv.float(), step))
