"""Paged attention, for decode, prefill and shared prefixes in any mix."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from ferrule.backend import (
    AttentionBackend,
    AttentionSpec,
    Ints,
    Layout,
    Platform,
    Shape,
    Step,
    Weights,
)
from ferrule_gpu import attention_plan
from ferrule_gpu.attention_plan import BLOCK_SIZE, Division
from ferrule_gpu.attention_tiles import Heads
from ferrule_gpu.kernels import decode, heads, prefill
from ferrule_gpu.launcher import Launcher, launcher_of, refuse_wide_dtype

_WRITE_TOKENS = 16


class GpuAttention(AttentionBackend):
    handles = frozenset(
        {"qk_norm", "late_norm", "window", "chunk", "soft_cap", "sinks", "fp8_cache", "int8_cache"}
    )
    capturable = True
    # A tile then lies within one block, and can be copied whole.
    block_size = BLOCK_SIZE

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._launch = launcher_of(platform)
        self._sizes = spec.kv_heads, spec.heads // spec.kv_heads, spec.head_size
        self._heads = Heads(*self._sizes, coded=spec.cache_codes is not None)
        self._reach = spec.reach
        self._constants = {
            **dict(zip(("KV_HEADS", "GROUP", "D"), self._sizes, strict=True)),
            "NORM": spec.qk_norm and ("after" if spec.late_norm else "before"),
        }
        self._window = spec.window or 2**30
        self._slope = spec.scale / spec.soft_cap if spec.soft_cap else None
        self._scale = (spec.soft_cap or spec.scale) * math.log2(math.e)
        self._eps = spec.qk_norm.eps if spec.qk_norm else 0.0

    @classmethod
    def refuses(cls, spec: AttentionSpec) -> str | None:
        if spec.head_size % 16 or spec.head_size > 256:
            return "needs a head size that is a multiple of 16, up to 256"
        if spec.heads > 64 * spec.kv_heads:
            return "takes at most 64 query heads for each KV head"
        return refuse_wide_dtype(spec)

    def pack(self, weights: Weights) -> Weights:
        """Puts the keys' scales in the order in which RoPE leaves a head."""
        if not self.spec.cache_codes:
            return weights
        keys, values = weights["cache_scales"]
        keys = torch.stack(keys.chunk(2, dim=1), dim=2).flatten(1)
        return weights | {"cache_scales": torch.stack([keys, values])}

    def allocate(self, num_blocks: int) -> tuple[Tensor, ...]:
        spec = self.spec
        shape = (2, num_blocks * spec.kv_heads * self.block_size, spec.head_size)
        return torch.empty(shape, dtype=spec.cache_dtype, device=self.platform.device).unbind()

    def plan_size(self, shape: Shape) -> int:
        return int(self._divide(shape).prefills.stop)

    def plan(self, shape: Shape, host: Layout[Ints], out: Ints) -> None:
        attention_plan.plan(self._divide(shape), self._heads, shape, host, out)

    def __call__(self, qkv: Tensor, step: Step) -> Tensor:
        spec, division = self.spec, self._divide(step.shape)
        out = qkv.new_empty(step.shape.tokens, spec.heads * spec.head_size)
        parts = qkv.new_empty(
            division.num_parts, spec.heads, spec.head_size + 16, dtype=torch.float
        )
        if not step.shape.decode:
            self._write(qkv, step)
        if division.num_prefills:
            self._prefill(qkv, step, division, out, parts)
        if division.num_decodes:
            self._decode(qkv, step, division, out, parts)
        if division.num_merges:
            tile = (4, 8) if step.shape.tokens > 8 else (1, 16)
            merge(self._launch, parts, step.plan[division.merges], out, *tile)
        return out

    def _divide(self, shape: Shape) -> Division:
        return attention_plan.divide(self._launch.target, self._heads, shape, reach=self._reach)

    def _norms(self) -> tuple[Tensor | None, Tensor | None]:
        return (self.q_norm, self.k_norm) if self.spec.qk_norm else (None, None)

    def _sinks(self) -> Tensor | None:
        return self.sinks if self.spec.sinks else None

    def _scales(self) -> Tensor | None:
        return self.cache_scales if self.spec.cache_codes else None

    def _write(self, qkv: Tensor, step: Step) -> None:
        self._launch(
            heads.write_cache,
            (-(-step.shape.tokens // _WRITE_TOKENS) * self.spec.kv_heads,),
            *(qkv, self._norms()[1], self._scales(), self.rope, *self.cache),
            *(step.positions, step.slots, step.shape.tokens, self._eps),
            BT=_WRITE_TOKENS,
            **self._constants,
        )

    def _prefill(
        self, qkv: Tensor, step: Step, division: Division, out: Tensor, parts: Tensor
    ) -> None:
        tile, copiers = division.prefill, list[Any]((None, None))
        if self._launch.target.tensor_copies:
            block = [tile.tokens, next_power_of_2(self.spec.head_size)]
            copiers = [TensorDescriptor.from_tensor(x, block) for x in self.cache]
        members = step.plan[division.members] if division.shared_prefix else None
        self._launch(
            prefill.prefill,
            (division.num_prefills * self.spec.kv_heads,),
            *(qkv, self._norms()[0], self._sinks(), self._scales(), self.rope, *self.cache),
            *(*copiers, step.block_table, step.positions, step.plan[division.prefills], members),
            *(out, parts, step.block_table.shape[1], self._scale, self._eps),
            WINDOW=self.spec.window,
            CHUNK=self.spec.chunk,
            SLOPE=self._slope,
            BM=tile.rows,
            BT=tile.tokens,
            STAGES=tile.stages,
            num_warps=tile.warps,
            **self._constants,
        )

    def _decode(
        self, qkv: Tensor, step: Step, division: Division, out: Tensor, parts: Tensor
    ) -> None:
        tile = division.decode
        self._launch(
            decode.decode,
            (division.num_decodes * self.spec.kv_heads,),
            *(qkv, *self._norms(), self._sinks(), self._scales(), self.rope, *self.cache),
            *(step.block_table, step.plan[division.decodes], out, parts, step.block_table.shape[1]),
            *(self._window, self._scale, self._eps, int(division.num_prefills > 0)),
            *(tile.release, tile.prefetch_tiles),
            CHUNK=self.spec.chunk,
            SLOPE=self._slope,
            BT=tile.tokens,
            TALL=tile.tall,
            EARLY=int(tile.early),
            STAGES=tile.stages,
            THREADS=tile.warps * self._launch.target.warp_size,
            num_warps=tile.warps,
            **self._constants,
        )


def merge(
    launch: Launcher, parts: Tensor, items: Tensor, out: Tensor, run: int, at_once: int
) -> None:
    """Joins the parts that the items list. kernels/decode.py says what the last two mean."""
    count, size = parts.shape[1], parts.shape[2] - 16
    launch(
        decode.merge,
        (len(items) // decode.MERGE.value, -(-count * size // (128 * run))),
        *(parts, items, out),
        HEADS=count,
        D=size,
        RUNS=128,
        RUN=run,
        AT_ONCE=at_once,
    )
