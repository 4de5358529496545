"""A linear layer: one fused kernel while the weights are the cost, and BLAS beyond that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import Linear, LinearSpec, Platform, Weights
from ferrule_gpu import linear_tiles, rowwise
from ferrule_gpu.kernels import linear as kernels
from ferrule_gpu.launcher import launcher_of, refuse_wide_dtype
from ferrule_gpu.linear_tiles import LinearTile


class GpuLinear(Linear):
    handles = frozenset({"norm", "bias", "swiglu", "geglu", "post_norm", "scale", "residual"})

    weight_scales: Tensor | None = None

    def __init__(self, spec: LinearSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._launch, self._format = launcher_of(platform), spec.format
        self._n, self._k = spec.matrices["weight"]
        self._eps = spec.norm.eps if spec.norm else 0.0
        self._gate = "silu" if spec.swiglu else "gelu" if spec.geglu else None
        # The norm's weight and the scale go into the matrix, unless float16's narrow range might
        # lose them.
        folds = spec.dtype == torch.bfloat16
        self._folded = folds and spec.norm is not None
        self._scales_result = spec.scale != 1 and (not folds or self._gate is not None)

    @classmethod
    def refuses(cls, spec: LinearSpec) -> str | None:
        return refuse_wide_dtype(spec)

    @property
    def _folds_scale(self) -> bool:
        return self.spec.scale != 1 and not (self.spec.post_norm or self._scales_result)

    def pack(self, weights: Weights) -> Weights:
        spec, packed = self.spec, dict(weights)
        if self._folded:
            packed["weight"] = packed["weight"] * packed.pop("norm_weight")
        for name in packed.keys() & {"weight", "bias"}:
            if self._gate:  # each gate beside its value, so that one tile has both
                packed[name] = torch.stack(packed[name].chunk(2), dim=1).flatten(0, 1)
            if self._folds_scale:
                packed[name] = packed[name] * spec.scale
        if spec.post_norm:
            packed["post_norm_weight"] = packed["post_norm_weight"].float() * spec.scale
        return packed

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        spec = self.spec
        if spec.post_norm:
            y, eps = self._product(x, None), spec.post_norm.eps
            return rowwise.rms_norm(self._launch, y, self.post_norm_weight, eps, residual)
        if self._scales_result:
            y = self._product(x, None)
            return y.mul_(spec.scale) if residual is None else residual.add_(y, alpha=spec.scale)
        return self._product(x, residual)

    def _product(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """With the norm before it and the bias and gate after it, added to any `residual`."""
        normed = self.spec.norm is not None
        tile = linear_tiles.choose(self._launch.target, x.shape[0], self._n, self._k, normed)
        x, norm = self._norm_unless(tile is not None and tile.norms, x)
        if tile is None:
            return self._blas(x, residual)
        out = self._output(x, residual)
        self._fused(x, out, tile, norm, residual is not None)
        return out

    def _norm_unless(self, kernel_can: bool, x: Tensor) -> tuple[Tensor, bool]:
        """The product's input, and whether the product's kernel has still to norm it."""
        if self.spec.norm is None or (kernel_can and self._folded):
            return x, self.spec.norm is not None
        weight = None if self._folded else self.norm_weight
        return rowwise.rms_norm(self._launch, x, weight, self._eps), False

    def _output(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return x.new_empty(x.shape[0], self.spec.out_features) if residual is None else residual

    def _wide_weight(self) -> Tensor:
        return self.weight

    def _blas(self, x: Tensor, residual: Tensor | None) -> Tensor:
        weight = self._wide_weight()
        if residual is not None and self.bias is None and not self._gate:
            return residual.addmm_(x, weight.T)
        y = F.linear(x, weight, self.bias)
        if self._gate:
            y = rowwise.gate(self._launch, y, self._gate)
        return y if residual is None else residual.add_(y)

    def _fused(
        self,
        x: Tensor,
        out: Tensor,
        tile: LinearTile,
        norm: bool,
        adds: bool,
        input_scales: Tensor | None = None,
    ) -> None:
        launch, rows = self._launch, x.shape[0]
        operands = x, self.weight, self.bias, out
        knobs = self._eps, tile.release, tile.prefetch_bytes // tile.n // 16 * 16
        constants = {
            "N": self._n,
            "K": self._k,
            "NORM": norm,
            "GATE": self._gate,
            "RESIDUAL": adds,
            "BN": tile.n,
            "BK": tile.k,
            "EARLY": tile.early,
            "STAGES": tile.stages,
            "THREADS": tile.warps * launch.target.warp_size,
            "num_warps": tile.warps,
        }
        programs = -(-self._n // tile.n) * -(-rows // tile.m)
        if tile.m == 1:
            launch(kernels.one_row, (programs,), *operands, *knobs, **constants)
            return
        partials = None
        if tile.splits > 1:
            cells = tile.m * (tile.n + norm)
            partials = x.new_empty(programs * tile.splits * cells, dtype=torch.float32)
        norm_weight = self.norm_weight if norm and not self._folded else None
        launch(
            kernels.few_rows,
            (programs, tile.splits),
            *(*operands, self.weight_scales, input_scales, norm_weight),
            *(partials, launch.counters, rows, *knobs),
            FORM=self._format,
            BM=tile.m,
            TALL=tile.tall,
            SLICES=tile.slices,
            SPLITS=tile.splits,
            **constants,
        )
