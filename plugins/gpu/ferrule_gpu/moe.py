"""A mixture of experts: four kernels for one token, five for a few, and seven for many."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ferrule.backend import (
    Experts,
    ExpertsSpec,
    Groups,
    Platform,
    Router,
    RouterSpec,
    Routing,
    Step,
    Weights,
)
from ferrule_gpu import moe_tiles, packing, quantised_tiles, rowwise
from ferrule_gpu.kernels import experts, grouping, routing
from ferrule_gpu.launcher import launcher_of, refuse_wide_dtype


class GpuRouter(Router):
    handles = frozenset({"bias", "sigmoid", "correction", "groups", "renormalise", "scale"})

    def __init__(self, spec: RouterSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._launch = launcher_of(platform)

    @classmethod
    def refuses(cls, spec: RouterSpec) -> str | None:
        return refuse_wide_dtype(spec)

    def __call__(self, x: Tensor, step: Step) -> Routing:
        spec, (normed, logits) = self.spec, self._score(x)
        ids = x.new_empty(len(x), spec.top_k, dtype=torch.int32)
        shares = torch.empty_like(ids, dtype=torch.float32)
        groups = spec.groups or Groups(1, 1, 1)
        self._launch(
            routing.choose,
            (len(x),),
            logits,
            self.bias if spec.bias else None,
            self.correction if spec.correction else None,
            *(step.real_tokens, ids, shares, len(logits), float(spec.scale)),
            N=spec.experts,
            TOP=spec.top_k,
            SIGMOID=spec.sigmoid,
            GROUPS=groups.number,
            KEPT=groups.kept,
            BEST=groups.best,
            RENORMALISE=spec.renormalise,
            num_warps=1,
        )
        return Routing(normed, ids, shares)

    def _score(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The normed input and the logits."""
        spec, launch, tokens = self.spec, self._launch, len(x)
        tile = moe_tiles.router(launch.target, tokens, spec.experts, spec.width)
        logits = x.new_empty(tile.splits, tokens, spec.experts, dtype=torch.float32)
        grid = cdiv(spec.experts, tile.n), cdiv(tokens, tile.m), tile.splits
        constants = {"N": spec.experts, "K": spec.width, "BN": tile.n, "num_warps": tile.warps}
        if tile.m == 1:
            normed = torch.empty_like(x)
            operands = x, self.norm_weight, self.weight, normed, logits, spec.norm.eps
            launch(routing.norm_and_score, grid, *operands, **constants)
        else:
            normed = rowwise.rms_norm(launch, x, self.norm_weight, spec.norm.eps)
            constants |= {"BM": tile.m, "BK": tile.k, "STAGES": tile.stages}
            launch(routing.score, grid, normed, self.weight, logits, tokens, **constants)
        return normed, logits


_Operands = tuple[Tensor, Tensor, Tensor | None, Tensor | None]
"""A product's input, weight, bias and shares."""


class _Grouping(NamedTuple):
    """kernels/grouping.py says what these mean."""

    ids: Tensor
    size: int
    number: int
    groups: Tensor | None = None
    members: Tensor | None = None


class GpuExperts(Experts):
    handles = frozenset({"weights_input", "bias", "clamp", "scale"}) | packing.FEATURES
    capturable = True

    def __init__(self, spec: ExpertsSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._launch, self._scale = launcher_of(platform), float(spec.scale)
        limit, slope = map(float, spec.clamp) if spec.clamp else (None, 1.0)
        self._activation = {"CLAMP": limit, "SLOPE": slope}

    @classmethod
    def refuses(cls, spec: ExpertsSpec) -> str | None:
        return refuse_wide_dtype(spec) or packing.refuse_format(spec)

    def pack(self, weights: Weights) -> Weights:
        packed, matrices = dict(weights), Weights()
        if form := self.spec.format:
            for name in self.spec.matrices:
                paired = name == "gate_up"
                matrix = packing.pack(packing.take(packed, name), form, self._launch.target, paired)
                matrices |= matrix.as_weights(name)
        for name in packed.keys() & {"gate_up", "gate_up_bias"}:  # each gate beside its value
            packed[name] = torch.stack(packed[name].chunk(2, dim=1), dim=2).flatten(1, 2)
        return packed | matrices

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        spec = self.spec
        before, after = (weights, None) if spec.weights_input else (None, weights)
        hidden = x.new_empty(ids.numel(), spec.inner)
        up = x, self.gate_up, self.gate_up_bias if spec.bias else None, before
        down = hidden, self.down, self.down_bias if spec.bias else None
        if len(x) == 1 and spec.format is None:
            self._one_up(*up, ids, hidden)
            self._one_down(*down, after, ids, residual)
        else:
            groups, outputs = self._group(ids), x.new_empty(ids.numel(), spec.width)
            self._grouped(up, groups, hidden, is_up=True)
            self._grouped((*down, None), groups, outputs, is_up=False)
            self._combine(outputs, after, residual)
        return residual

    def _one_up(self, *operands: Tensor | None) -> None:
        spec, n = self.spec, 2 * self.spec.inner
        tile = moe_tiles.one_up(self._launch.target, spec.width)
        self._launch(
            experts.one_up,
            (cdiv(n, tile.n), spec.top_k),
            *operands,
            N=n,
            K=spec.width,
            BN=tile.n,
            num_warps=tile.warps,
            **self._activation,
        )

    def _one_down(self, *operands: Tensor | None) -> None:
        spec = self.spec
        tile = moe_tiles.one_down(self._launch.target, spec.inner, spec.top_k)
        self._launch(
            experts.one_down,
            (cdiv(spec.width, tile.n),),
            *(*operands, self._scale),
            N=spec.width,
            K=spec.inner,
            TOP=spec.top_k,
            BN=tile.n,
            BK=tile.k,
            TILES=tile.early,
            num_warps=tile.warps,
        )

    def _group(self, ids: Tensor) -> _Grouping:
        spec, tokens = self.spec, len(ids)
        size = moe_tiles.group_size(tokens, spec.experts, spec.top_k)
        if spec.format and tokens <= (side := self._launch.target.matrix_side):
            size = side
        if tokens <= moe_tiles.FEW_TOKENS:
            return _Grouping(ids, size, ids.numel())
        number = spec.experts + ids.numel() // size
        groups, members = ids.new_empty(number, 2), ids.new_empty(number, size)
        self._launch(
            grouping.sort,
            (spec.experts,),
            *(ids, groups, members, tokens, size),
            TOP=spec.top_k,
            BT=cdiv(4096, next_power_of_2(spec.top_k)),
            num_warps=8,
        )
        return _Grouping(ids, size, number, groups, members)

    def _grouped(self, operands: _Operands, by: _Grouping, out: Tensor, is_up: bool) -> None:
        spec, target = self.spec, self._launch.target
        n, k = (2 * spec.inner, spec.width) if is_up else (spec.width, spec.inner)
        tile, band = moe_tiles.grouped(target, by.size), min(moe_tiles.BAND, by.number)
        (x, *rest), name, input_scales = operands, "gate_up" if is_up else "down", None
        if form := spec.format:
            tile = quantised_tiles.grouped(target, form, by.size)
            codes = quantised_tiles.input_codes(target, form, by.size)
            x, input_scales = rowwise.prepare(self._launch, x, codes)
        scales, order = (self.weights.get(f"{name}_{part}") for part in ("scales", "order"))
        self._launch(
            experts.grouped,
            (band, cdiv(n, tile.n), cdiv(by.number, band)),
            *(x, *rest, scales, order, input_scales),
            *(by.ids, out, by.groups, by.members, len(by.ids), by.number),
            tile.prefetch_bytes // tile.n // 16 * 16,
            N=n,
            K=k,
            TOP=spec.top_k,
            UP=is_up,
            FORM=form,
            BM=tile.m,
            BN=tile.n,
            BK=tile.k,
            TALL=tile.tall,
            STAGES=tile.stages,
            THREADS=tile.warps * target.warp_size,
            num_warps=tile.warps,
            **self._activation,
        )

    def _combine(self, outputs: Tensor, shares: Tensor | None, residual: Tensor) -> None:
        tokens, width = residual.shape
        self._launch(
            experts.combine,
            (tokens, cdiv(width, 1024)),
            *(outputs, shares, residual, self._scale),
            N=width,
            TOP=self.spec.top_k,
            BN=1024,
            num_warps=128 // self._launch.target.warp_size,
        )
