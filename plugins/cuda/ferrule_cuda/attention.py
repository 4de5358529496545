"""Native attention for the steps where it beats Triton's. The cache and the plan are the same."""

import functools
from typing import NamedTuple

from torch import Tensor

from ferrule.backend import AttentionSpec, Ints, Layout, Platform, Shape, Step
from ferrule_gpu import Target
from ferrule_gpu.attention import GpuAttention
from ferrule_gpu.attention_plan import Division, divide, narrowed
from ferrule_gpu.attention_tiles import Heads
from ferrule_gpu.linear_tiles import AFTER_WAIT, AT_START
from ferrule_gpu.native import MAX_ROWS


class ClusterTile(NamedTuple):
    """csrc/gpu/decode.cu says what these mean."""

    splits: int
    warps: int
    release: int
    prefetch_rounds: int = 1
    claims_l1: bool = False


class ClusterAttention(GpuAttention):
    """Decodes a few requests, or some dozens of short ones, in one kernel. Hopper and later.

    One class serves all of a model's layers, so it takes every feature that Triton's kernels do,
    and leaves to them the layers with one that the C++ lacks.
    """

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._decodes_natively = spec.features <= {"qk_norm", "window", "fp8_cache"}

    @classmethod
    def refuses(cls, spec: AttentionSpec) -> str | None:
        if spec.head_size not in (64, 128) or spec.heads > 8 * spec.kv_heads:
            return "needs heads of size 64 or 128, and at most 8 for each KV head"
        return super().refuses(spec)

    def plan(self, shape: Shape, host: Layout[Ints], out: Ints) -> None:
        if self._tile(shape) is None:
            super().plan(shape, host, out)

    def __call__(self, qkv: Tensor, step: Step) -> Tensor:
        spec, tile = self.spec, self._tile(step.shape)
        if tile is None:
            return super().__call__(qkv, step)
        out = qkv.new_empty(step.shape.tokens, spec.heads * spec.head_size)
        self._launch.call_native(
            "decode",
            spec.dtype,
            *(qkv, *self._norms(), self._scales(), self.rope, *self.cache),
            *(step.block_table, step.lengths, out, step.shape.requests, *self._sizes),
            *(step.block_table.shape[1], self._window, self._scale, self._eps, *tile),
        )
        return out

    def _tile(self, shape: Shape) -> ClusterTile | None:
        if not self._decodes_natively:
            return None
        return choose(self._launch.target, self._heads, narrowed(shape, self._reach))


class HopperAttention(ClusterAttention):
    """Prefills with the warpgroup instructions that Hopper alone has."""

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._prefills_natively = spec.features <= {"qk_norm", "fp8_cache"}

    def _divide(self, shape: Shape) -> Division:
        large_rows = 192 if self._prefills_natively and self.spec.head_size == 64 else 128
        return divide(self._launch.target, self._heads, shape, large_rows, self._reach)

    def _prefill(
        self, qkv: Tensor, step: Step, division: Division, out: Tensor, parts: Tensor
    ) -> None:
        if not self._prefills_natively or division.prefill.rows < 128:
            return super()._prefill(qkv, step, division, out, parts)
        members, to = (
            (step.plan[division.members], parts) if division.shared_prefix else (None, out)
        )
        blocks = min(division.num_prefills * self.spec.kv_heads, self._launch.target.processors)
        self._launch.call_native(
            "prefill",
            self.spec.dtype,
            *(qkv, self._norms()[0], self._scales(), self.rope, *self.cache, step.block_table),
            *(step.positions, step.plan[division.prefills], members, to, len(self.cache[0])),
            *(*self._sizes, step.block_table.shape[1], self._scale, self._eps, blocks),
        )


@functools.lru_cache(4096)
def choose(target: Target, heads: Heads, shape: Shape) -> ClusterTile | None:
    """Every request gets the same number of blocks, so their lengths may not differ by much."""
    pairs, sms = shape.requests * heads.kv_heads, target.processors
    if not shape.decode or shape.shared_prefix:
        return None
    if shape.context <= 1024 and pairs <= 4 * sms:
        # A cluster lies within one group of processors, so larger ones cannot use them all.
        splits = min(6, max(3 * sms // 4 // pairs, 2 if 2 * pairs <= sms else 1))
        warps = 12 if splits == 1 and heads.size == 64 else 8
        if pairs > sms:  # few enough that a processor's registers hold all its blocks at once
            resident = 12 if heads.size == 128 else 16 if heads.coded else 20
            warps = min(8, resident // -(-pairs // sms))
        release = AFTER_WAIT if shape.requests == 1 else AT_START
        # From so many rows on, the linear layers fill shared memory.
        claims_l1 = shape.requests > MAX_ROWS and pairs * heads.size >= 120 * sms
        return ClusterTile(splits, max(warps, heads.group + 1), release, claims_l1=claims_l1)
    if shape.requests == 1 and shape.context <= 16384 and 8 <= pairs <= sms // 8:
        # Where there is little to merge. Only data-centre chips have clusters of more than 8.
        wide = heads.group <= 2 and pairs <= sms // 16 and target.shared_bytes > 200 * 2**10
        return ClusterTile(16, 6, AFTER_WAIT) if wide else ClusterTile(8, 12, AFTER_WAIT)
    return None
