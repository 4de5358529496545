"""Mamba 2 and the gated delta rule, for single tokens and prompts in any mix."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import Ints, Layout, Platform, Recurrent, RecurrentSpec, Shape, Step, Weights
from ferrule_gpu import recurrent_tiles
from ferrule_gpu.kernels import advance, chunks
from ferrule_gpu.kernels.state import Sizes
from ferrule_gpu.launcher import launcher_of, refuse_wide_dtype

_HEADER: int = chunks.HEADER.value
_ITEM: int = chunks.ITEM.value
_PROMPTS_AT_ONCE = 4
"""A grid has room for so many requests of several tokens. Programs come back for any more."""


class GpuRecurrent(Recurrent):
    handles = frozenset({"conv_bias", "delta", "norm"})
    capturable = True

    taps: Tensor
    """[conv_size, conv_width], the newest token's first."""
    rate: Tensor
    """The base-2 logarithm of the decay in a unit of time."""

    def __init__(self, spec: RecurrentSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._launch = launcher_of(platform)
        self._tile = recurrent_tiles.chunks(self._launch.target, spec)
        self._eps = spec.norm.eps if spec.norm else 0.0

    @classmethod
    def refuses(cls, spec: RecurrentSpec) -> str | None:
        if not {spec.key_size, spec.value_size} <= {16, 32, 64, 128}:
            return "needs key and value sizes of 16, 32, 64 or 128"
        if spec.conv_size > 8:
            return "takes a convolution over at most 8 tokens"
        return refuse_wide_dtype(spec)

    @property
    def state_size(self) -> int:
        """The history is a ring with a row to spare."""
        return super().state_size + self.spec.conv_width

    def pack(self, weights: Weights) -> Weights:
        packed = dict(weights)
        packed["taps"] = packed.pop("conv_weight").flip(1).T.contiguous()
        packed["rate"] = packed.pop("log_rate").exp() * -math.log2(math.e)
        return packed

    def plan_size(self, shape: Shape) -> int:
        most_chunks = shape.tokens // self._tile.tokens + shape.requests
        return 0 if shape.decode else _HEADER + most_chunks * _ITEM

    def plan(self, shape: Shape, host: Layout[Ints], out: Ints) -> None:
        """Lists chunks by their place in their request, and the longest request's first."""
        if shape.decode:
            return
        counts = np.diff(host.query_starts)
        prompts = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts > 1)]
        offsets = np.arange(0, counts.max(), self._tile.tokens)
        place, rank = np.nonzero(offsets[:, None] < counts[prompts])
        request = prompts[rank]
        first = host.query_starts[request] + offsets[place]
        items = np.stack([request, first, host.query_starts[request + 1], host.positions[first]], 1)
        out[:_HEADER] = len(prompts), len(items)
        out[_HEADER : _HEADER + items.size] = items.ravel()

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        spec, shape = self.spec, step.shape
        out = x.new_empty(shape.tokens, spec.heads * spec.value_size)
        raw = torch.empty_like(out, dtype=self._tile.operands) if spec.norm else None
        sizes = Sizes(
            *(spec.heads, spec.key_heads, spec.key_size, spec.value_size, spec.conv_size),
            *(spec.delta, spec.conv_width, spec.in_features),
            words=self.blocks.shape[1],
            depth=step.block_table.shape[1] // 2,
        )
        if has_prompts := shape.tokens > shape.requests:
            self._scan(x, step, sizes, raw, out)
        if not has_prompts or shape.requests > 1:
            self._advance(x, step, sizes, raw, out, beside=has_prompts)
        if has_prompts and spec.norm and self._tile.values < spec.value_size:
            self._launch(
                chunks.finish_heads,
                (spec.heads, self._chunks_at_once(shape)),
                *(x, self.norm_weight, step.plan, raw, out, self._eps),
                S=sizes,
                C=self._tile.tokens,
                num_warps=self._tile.row_warps,
            )
        return out

    def _chunks_at_once(self, shape: Shape) -> int:
        return (shape.tokens - 1) // self._tile.tokens + min(shape.requests, _PROMPTS_AT_ONCE)

    def _output_weights(self) -> tuple[Tensor | None, Tensor | None]:
        return None if self.spec.delta else self.skip, self.norm_weight if self.spec.norm else None

    def _advance(
        self, x: Tensor, step: Step, sizes: Sizes, raw: Tensor | None, out: Tensor, beside: bool
    ) -> None:
        tile = recurrent_tiles.advance(self._launch.target, self.spec, step.shape.requests)
        self._launch(
            advance.advance,
            (step.shape.requests * out.shape[1] // tile.values,),
            *(x, self.taps, self.conv_bias, self.rate, self.time_bias, *self._output_weights()),
            *(self.blocks, step.block_table, step.query_starts, step.lengths, step.real_tokens),
            *(self._launch.counters, raw, out, self._eps, int(beside)),
            S=sizes,
            BV=tile.values,
            num_warps=tile.warps,
        )

    def _scan(self, x: Tensor, step: Step, sizes: Sizes, raw: Tensor | None, out: Tensor) -> None:
        spec, tile, tokens = self.spec, self._tile, step.shape.tokens
        scratch = functools.partial(x.new_empty, tokens, dtype=self._tile.operands)
        mixed = scratch(spec.conv_width)
        solvers = scratch(spec.heads, tile.tokens) if spec.delta else None
        paces = x.new_empty(spec.heads, 2, tokens, dtype=torch.float32)
        launch = functools.partial(self._launch, S=sizes, C=tile.tokens)
        layout, at_once = (
            (self.blocks, step.block_table, step.plan),
            self._chunks_at_once(step.shape),
        )
        launch(
            chunks.prepare_keys,
            (2 * spec.key_heads, at_once),
            *(x, self.taps, self.conv_bias, *layout, mixed),
            num_warps=tile.row_warps,
        )
        launch(
            chunks.prepare_heads,
            (spec.heads, at_once),
            *(x, self.taps, self.conv_bias, self.rate, self.time_bias, *layout),
            *(mixed, paces, solvers, tokens),
            BV=min(spec.value_size, 64),
        )
        launch(
            chunks.scan,
            (out.shape[1] // tile.values, min(step.shape.requests, _PROMPTS_AT_ONCE)),
            *(x, *self._output_weights(), *layout, mixed, paces, solvers, raw, out),
            *(tokens, self._eps),
            BV=tile.values,
            STAGES=tile.stages,
            num_warps=tile.warps,
        )
