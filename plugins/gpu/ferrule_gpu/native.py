"""The kernels of csrc/gpu that every vendor builds. Without them, Triton's do the same work."""

import functools
import importlib
from typing import Any, NamedTuple

from torch import Tensor

from ferrule.backend import LinearSpec
from ferrule_gpu.launcher import Target
from ferrule_gpu.linear import GpuLinear
from ferrule_gpu.linear_tiles import AFTER_WAIT, AT_START

_MAX_ROWS = 16
_MAX_THREADS = 512
_STEP = 32


def load_native(package: str, compiler: str) -> tuple[Any, str]:
    """A plugin's `_native` module if the current device can run it, and a note for the user."""
    try:
        native = importlib.import_module(f"{package}._native")
        native.architecture()
    except ModuleNotFoundError:
        cause = "were not built"
    except (ImportError, RuntimeError) as error:
        cause = f"cannot run here ({error})"
    else:
        return native, "The native kernels are in use."
    name = package.replace("_", "-")
    remedy = f"For faster decoding, install {name} again with {compiler} on the PATH."
    return None, f"The native kernels {cause}, so Triton's serve in their place. {remedy}"


class NativeTile(NamedTuple):
    """csrc/gpu/linear.cu says what these mean."""

    tiles: int
    depth: int
    warps: int
    release: int = AFTER_WAIT
    prefetch_bytes: int = 0


class NativeLinear(GpuLinear):
    @classmethod
    def refuses(cls, spec: LinearSpec) -> str | None:
        n, k = spec.weight_shapes["weight"]
        if n % 16 or k % 64 or k < 128:
            return "needs a multiple of 16 outputs, and of 64 inputs from 128 up"
        if spec.swiglu and spec.residual:
            return "does not both gate and add a residual"
        return super().refuses(spec)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        spec, rows = self.spec, x.shape[0]
        tile = choose(self._launch.target, rows, self._n, self._k)
        if tile is None:
            return super().__call__(x, residual)
        x, norm = self._norm_unless(True, x)
        out = self._output(x, residual)
        problem = rows, self._n, self._k, norm, spec.swiglu, spec.residual, self._eps
        self._launch.call_native(
            "linear", spec.dtype, x, self.weight, self.bias, out, *problem, *tile
        )
        return out


@functools.cache
def choose(target: Target, rows: int, n: int, k: int) -> NativeTile | None:
    if rows > _MAX_ROWS:
        return None
    tile_rows = target.warp_size // 4
    tiles = next(
        t
        for t in (4, 2, 1)
        if t == 1
        or (
            n % (t * tile_rows) == 0
            and n // (t * tile_rows) >= 0.9 * target.processors
            and k >= 128 * t
        )
    )
    depth = 4 if k % 128 == 0 and k >= 2048 else 2
    warps = min(_MAX_THREADS // target.warp_size, k // (depth * _STEP))
    return NativeTile(tiles, depth, warps, AT_START, 1024)
