"""A linear layer with the warpgroup instructions that Hopper alone has."""

import weakref

from torch import Tensor

from ferrule.backend import LinearSpec
from ferrule_cuda import linear_tiles
from ferrule_gpu.native import MAX_ROWS, NativeLinear

_DEEP_RING_ROWS = 128
"""Up to here a ring has stages to spare."""


class HopperLinear(NativeLinear):
    @classmethod
    def refuses(cls, spec: LinearSpec) -> str | None:
        if spec.weight_shapes["weight"][0] % 32:
            return "needs a multiple of 32 outputs"
        return super().refuses(spec)

    def _product(self, x: Tensor, residual: Tensor | None) -> Tensor:
        spec, launch, rows, n, k = self.spec, self._launch, x.shape[0], self._n, self._k
        if rows <= MAX_ROWS:
            return super()._product(x, residual)
        spare = launch.spare_bytes if rows <= _DEEP_RING_ROWS else 0
        target = launch.target._replace(shared_bytes=launch.target.shared_bytes - spare)
        tile = linear_tiles.choose(target, rows, n, k, spec.swiglu or self._folded)
        x, norm = self._norm_unless(tile is not None and tile.norms(k) and residual is None, x)
        if tile is None:
            return self._blas(x, residual)
        out = self._output(x, residual)
        problem = rows, n, k, norm, spec.swiglu, residual is not None, self._eps
        cut = *tile, launch.target.processors
        launch.call_native("matmul", spec.dtype, x, self.weight, self.bias, out, *problem, *cut)
        launch.settled = weakref.ref(out)
        return out
