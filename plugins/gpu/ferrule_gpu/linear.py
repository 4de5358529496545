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
    handles = frozenset({"norm", "bias", "swiglu", "residual"})

    def __init__(self, spec: LinearSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._launch = launcher_of(platform)
        self._n, self._k = spec.weight_shapes["weight"]
        self._eps = spec.norm.eps if spec.norm else 0.0
        # The norm's weight goes into the matrix, unless float16's narrow range might lose it.
        self._folded = spec.norm is not None and spec.dtype == torch.bfloat16

    @classmethod
    def refuses(cls, spec: LinearSpec) -> str | None:
        return refuse_wide_dtype(spec)

    def pack(self, weights: Weights) -> Weights:
        packed = dict(weights)
        if self._folded:
            packed["weight"] = packed["weight"] * packed.pop("norm_weight")
        if self.spec.swiglu:  # each gate beside its value, so that one tile has both
            for name in packed.keys() & {"weight", "bias"}:
                packed[name] = torch.stack(packed[name].chunk(2), dim=1).flatten(0, 1)
        return packed

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        normed = self.spec.norm is not None
        tile = linear_tiles.choose(self._launch.target, x.shape[0], self._n, self._k, normed)
        x, norm = self._norm_unless(tile is not None and tile.norms, x)
        if tile is None:
            return self._blas(x, residual)
        out = self._output(x, residual)
        self._fused(x, out, tile, norm)
        return out

    def _norm_unless(self, kernel_can: bool, x: Tensor) -> tuple[Tensor, bool]:
        """The product's input, and whether the product's kernel has still to norm it."""
        if self.spec.norm is None or (kernel_can and self._folded):
            return x, self.spec.norm is not None
        weight = None if self._folded else self.norm_weight
        return rowwise.rms_norm(self._launch, x, weight, self._eps), False

    def _output(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return x.new_empty(x.shape[0], self.spec.out_features) if residual is None else residual

    def _blas(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if residual is not None and self.bias is None and not self.spec.swiglu:
            return residual.addmm_(x, self.weight.T)
        y = F.linear(x, self.weight, self.bias)
        if self.spec.swiglu:
            y = rowwise.swiglu(self._launch, y)
        return y if residual is None else residual.add_(y)

    def _fused(self, x: Tensor, out: Tensor, tile: LinearTile, norm: bool) -> None:
        launch, rows = self._launch, x.shape[0]
        operands = x, self.weight, self.bias, out
        knobs = self._eps, tile.release, tile.prefetch_bytes // tile.n // 16 * 16
        constants = {
            "N": self._n,
            "K": self._k,
            "NORM": norm,
            "SWIGLU": self.spec.swiglu,
            "RESIDUAL": self.spec.residual,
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
            partials = x.new_empty(programs * tile.splits * tile.m * tile.n, dtype=torch.float32)
        launch(
            kernels.few_rows,
            (programs, tile.splits),
            *(*operands, partials, launch.counters, rows, *knobs),
            BM=tile.m,
            TALL=tile.tall,
            SLICES=tile.slices,
            SPLITS=tile.splits,
            **constants,
        )
