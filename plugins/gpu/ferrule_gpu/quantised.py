"""A linear layer whose weights stay quantised.

With few rows they are widened in registers. With many, either the input is rounded to 8 bits as
well, or the matrix is widened for BLAS.
"""

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from ferrule.backend import Format, LinearSpec, Platform, Weights
from ferrule_gpu import packing, quantised_tiles, rowwise
from ferrule_gpu.kernels import quantised as kernels
from ferrule_gpu.linear import GpuLinear
from ferrule_gpu.linear_tiles import LinearTile


class GpuQuantisedLinear(GpuLinear):
    """packing.py gives the layout of `weight`, `weight_scales` and `weight_order`.

    Each gate's row and bias lie beside its value's. The norm's weight stays apart.
    """

    handles = GpuLinear.handles | packing.FEATURES

    _format: Format
    weight_scales: Tensor
    weight_order: Tensor | None = None

    def __init__(self, spec: LinearSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._folded = False
        self._scales_result |= spec.scale != 1 and self._format.codes == "fp4"

    @classmethod
    def refuses(cls, spec: LinearSpec) -> str | None:
        if spec.format is None:
            return "is for quantised weights"
        return packing.refuse_format(spec) or super().refuses(spec)

    def pack(self, weights: Weights) -> Weights:
        rest = dict(weights)
        matrix = packing.take(rest, "weight")
        if self._folds_scale:
            matrix = matrix._replace(scales=matrix.scales * self.spec.scale)
        matrix = packing.pack(
            matrix, self._format, self._launch.target, paired=self._gate is not None
        )
        return super().pack(rest) | matrix.as_weights("weight")

    def _product(self, x: Tensor, residual: Tensor | None) -> Tensor:
        spec, target, rows = self.spec, self._launch.target, len(x)
        # In float16, the input times the norm's weight might overflow before the norm's factor.
        may_norm = spec.norm is not None and spec.dtype == torch.bfloat16
        tile = quantised_tiles.choose(target, self._format, rows, self._n, self._k, may_norm)
        norms = tile is not None and tile.norms
        codes = quantised_tiles.input_codes(target, self._format, rows) if tile else None
        weight = self.norm_weight if spec.norm and not norms else None
        given, scales = rowwise.prepare(
            self._launch, x, codes, weight, self._eps, self.weight_order
        )
        if tile is None:
            return self._blas(given, residual)
        out = self._output(x, residual)
        if tile.tall:
            self._fused(given, out, tile, norms, residual is not None, scales)
        else:
            self._many_rows(given, scales, out, tile, residual is not None)
        return out

    def _many_rows(
        self, x: Tensor, scales: Tensor | None, out: Tensor, tile: LinearTile, adds: bool
    ) -> None:
        tiles = cdiv(len(x), tile.m) * cdiv(self._n, tile.n)
        self._launch(
            kernels.many_rows,
            (min(tiles, self._launch.target.processors),),
            TensorDescriptor.from_tensor(x, [tile.m, tile.k]),
            TensorDescriptor.from_tensor(self.weight, [tile.n, tile.k]),
            *(scales, self.weight_scales, self.bias, out, len(x)),
            N=self._n,
            K=self._k,
            GATE=self._gate,
            RESIDUAL=adds,
            BM=tile.m,
            BN=tile.n,
            BK=tile.k,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _wide_weight(self) -> Tensor:
        n, k, height, depth = self._n, self._k, 32, 256
        wide = self.weight.new_empty(n, k, dtype=self.spec.dtype)
        constants = {"N": n, "K": k, "FORM": self._format, "BN": height, "BK": depth}
        grid = (cdiv(n, height) * cdiv(k, depth),)
        self._launch(kernels.widen_matrix, grid, self.weight, self.weight_scales, wide, **constants)
        return wide
