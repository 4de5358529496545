"""Multi-head latent attention over a compressed paged cache, for decode and prefill in any mix."""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from ferrule.backend import Ints, LatentAttention, LatentSpec, Layout, Platform, Shape, Step
from ferrule_gpu import latent_plan, latent_tiles
from ferrule_gpu.attention import merge
from ferrule_gpu.attention_plan import BLOCK_SIZE
from ferrule_gpu.kernels import expanded, latent
from ferrule_gpu.latent_plan import Division
from ferrule_gpu.launcher import launcher_of, refuse_wide_dtype

_WRITE_TOKENS = 4


class GpuLatent(LatentAttention):
    capturable = True
    block_size = BLOCK_SIZE

    def __init__(self, spec: LatentSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._launch = launcher_of(platform)
        self._scale = spec.scale * math.log2(math.e)

    @classmethod
    def refuses(cls, spec: LatentSpec) -> str | None:
        for name, largest in latent_tiles.LARGEST.items():
            if getattr(spec, name) not in range(16, largest + 1, 16):
                return f"needs a {name} that is a multiple of 16, up to {largest}"
        return refuse_wide_dtype(spec)

    def allocate(self, num_blocks: int) -> tuple[Tensor, ...]:
        return tuple(part.flatten(0, 2) for part in super().allocate(num_blocks))

    def plan_size(self, shape: Shape) -> int:
        return int(self._divide(shape).lists[-1].stop)

    def plan(self, shape: Shape, host: Layout[Ints], out: Ints) -> None:
        latent_plan.plan(self._divide(shape), host, out)

    def __call__(self, q: Tensor, kv: Tensor, step: Step) -> Tensor:
        division = self._divide(step.shape)
        self._write(kv, step)
        out = self._absorbed(q, step, division)
        if division.expansion.capacity:
            self._expanded(q, step, division, out)
        return out.flatten(1)

    def _divide(self, shape: Shape) -> Division:
        return latent_plan.divide(self._launch.target, self.spec, shape)

    def _write(self, kv: Tensor, step: Step) -> None:
        self._launch(
            latent.write_latents,
            (cdiv(len(kv), _WRITE_TOKENS),),
            *(kv, self.norm_weight, self.rope, *self.cache, step.positions, step.slots),
            *(kv.stride(0), len(kv), self.spec.norm.eps),
            L=self.spec.latent_size,
            R=self.spec.rope_size,
            BM=_WRITE_TOKENS,
        )

    def _absorbed(self, q: Tensor, step: Step, division: Division) -> Tensor:
        """[tokens, heads, value_size], with nothing yet for the tokens that are expanded."""
        spec, tokens = self.spec, step.plan[division.lists.tokens]
        up = self.up.unflatten(0, (spec.heads, -1))
        to_key, to_value = up.split([spec.key_size, spec.value_size], dim=1)
        absorbed = self._project(q.unflatten(1, (spec.heads, -1)), to_key, tokens)
        return self._project(self._attend(q, absorbed, step, division), to_value.mT, tokens)

    def _project(self, x: Tensor, weights: Tensor, tokens: Tensor) -> Tensor:
        heads, k, n = weights.shape
        out = x.new_empty(len(x), heads, n)
        tile = latent_tiles.projection(len(x), k, n)
        columns = cdiv(n, tile.columns)
        at_once = cdiv(4 * self._launch.target.processors, columns * heads)
        self._launch(
            latent.project,
            (columns, heads, min(cdiv(len(x), tile.rows), at_once)),
            *(x, weights, tokens, out, *x.stride()[:2]),
            STRIDES=weights.stride(),
            HEADS=heads,
            K=k,
            N=n,
            BM=tile.rows,
            BN=tile.columns,
        )
        return out

    def _attend(self, q: Tensor, absorbed: Tensor, step: Step, division: Division) -> Tensor:
        spec, (absorption, _, lists) = self.spec, division
        tile, out = absorption.tile, torch.empty_like(absorbed)
        parts = q.new_empty(
            absorption.num_parts, spec.heads, spec.latent_size + 16, dtype=torch.float
        )
        self._launch(
            latent.attend_latents,
            (cdiv(spec.heads, absorption.group), absorption.num_shares),
            *(q, absorbed, self.rope, *self.cache, step.block_table),
            *(step.plan[lists.shares], step.plan[lists.absorbed], out, parts),
            *(q.stride(0), step.block_table.shape[1], self._scale),
            HEADS=spec.heads,
            GROUP=absorption.group,
            L=spec.latent_size,
            K=spec.key_size,
            R=spec.rope_size,
            BM=tile.rows,
            BT=tile.tokens,
            STAGES=tile.stages,
            THREADS=tile.warps * self._launch.target.warp_size,
            num_warps=tile.warps,
        )
        run, at_once = (4, 8) if len(q) > 4 else (1, 32)
        merge(self._launch, parts, step.plan[lists.merges], out, run, at_once)
        return out

    def _expanded(self, q: Tensor, step: Step, division: Division, out: Tensor) -> None:
        spec, target, (_, expansion, lists) = self.spec, self._launch.target, division
        tile, rows = expansion.tile, expansion.heads * expansion.capacity
        sizes = {"K": spec.key_size, "R": spec.rope_size, "V": spec.value_size}
        keys, values = q.new_empty(rows, spec.key_size), q.new_empty(rows, spec.value_size)
        space = keys, q.new_empty(expansion.capacity, spec.rope_size), values
        copiers = [
            TensorDescriptor.from_tensor(x, [tile.tokens, next_power_of_2(x.shape[1])])
            if target.tensor_copies
            else None
            for x in space
        ]
        for first in range(0, spec.heads, expansion.heads):
            heads = min(expansion.heads, spec.heads - first)
            self._launch(
                expanded.expand,
                (heads, max(1, 2 * target.processors // heads)),
                *(*self.cache, self.up, step.block_table, step.plan[lists.blocks], *space),
                *(step.block_table.shape[1], expansion.capacity, first),
                L=spec.latent_size,
                BK=64,
                num_warps=8,
                **sizes,
            )
            self._launch(
                expanded.attend_expanded,
                (heads, expansion.num_items),
                *(q, self.rope, *space, *copiers, step.plan[lists.expanded], out),
                *(q.stride(0), expansion.capacity, first, self._scale),
                HEADS=spec.heads,
                BM=tile.rows,
                BT=tile.tokens,
                STAGES=tile.stages,
                num_warps=tile.warps,
                **sizes,
            )
