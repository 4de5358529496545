"""The kernels of csrc/gpu that every vendor builds. Without them, Triton's do the same work."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ferrule.backend import LinearSpec
from ferrule_gpu.launcher import Target
from ferrule_gpu.linear import GpuLinear
from ferrule_gpu.linear_tiles import AFTER_LOOP, AFTER_WAIT, AT_START

MAX_ROWS = 16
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
    release: int
    prefetch_bytes: int = 512


class NativeLinear(GpuLinear):
    # `post_norm` and `scale` lie outside the product, which is all that the C++ computes.
    handles = frozenset({"norm", "bias", "swiglu", "post_norm", "scale", "residual"})

    @classmethod
    def refuses(cls, spec: LinearSpec) -> str | None:
        n, k = spec.weight_shapes["weight"]
        if n % 16 or k % 64 or k < 128:
            return "needs a multiple of 16 outputs, and of 64 inputs from 128 up"
        if spec.swiglu and spec.residual:
            return "does not both gate and add a residual"
        return super().refuses(spec)

    def _product(self, x: Tensor, residual: Tensor | None) -> Tensor:
        spec, launch, rows = self.spec, self._launch, x.shape[0]
        if rows > MAX_ROWS:
            return super()._product(x, residual)
        x, norm = self._norm_unless(True, x)
        out, tile = self._output(x, residual), choose(launch.target, rows, self._n, self._k)
        problem = rows, self._n, self._k, norm, spec.swiglu, residual is not None, self._eps
        launch.call_native("linear", spec.dtype, x, self.weight, self.bias, out, *problem, *tile)
        return out


@functools.cache
def choose(target: Target, rows: int, n: int, k: int) -> NativeTile:
    """The first wish that divides the shape. The last one divides any that is not refused."""
    tile_rows = target.warp_size // 4
    groups = -(-rows // tile_rows)
    for tiles, depth, warps, release in _wishes(rows, n / tile_rows / target.processors, k):
        if groups > 1 and tiles * depth >= 16:
            depth //= 2  # the second group of rows needs the registers
        warps = min(warps, _MAX_THREADS // target.warp_size, k // (depth * _STEP))
        if n % (tiles * tile_rows) == 0 and k % (depth * _STEP) == 0 and warps >= groups * tiles:
            return NativeTile(tiles, depth, warps, release)
    raise ValueError(f"no native tile divides a weight of {n} x {k}")


def _wishes(rows: int, share: float, k: int) -> Iterator[tuple[int, int, int, int]]:
    """`share` is the number of tiles for each processor."""
    if share > 32:  # a vocabulary: many waves of small blocks
        if k >= 2048:
            yield 1, 8, 4 if k < 4096 else 8, AFTER_LOOP
        yield 2, 4, 4 if rows == 1 else 8, AFTER_LOOP
    elif share > 8:
        yield (4, 4, 16, AT_START) if rows == 1 and k <= 2048 else (2, 4, 8, AT_START)
    # One wave that has all its weights in registers before the wait. Half the processors are
    # enough for that, and the neighbouring kernels can start on the others.
    for tiles, depth in (6, 2), (4, 2), (4, 4), (2, 2), (2, 4), (1, 8):
        if 0.45 <= share / tiles <= 1 and 16 * depth * _STEP >= k:
            if (tiles, depth) == (4, 2):
                yield 2, 2, 8, AT_START  # several small blocks a processor do better than this one
            yield tiles, depth, 16, AFTER_WAIT if depth == 8 else AT_START
    if share >= 0.9:
        yield 4 if share > 2 else 2, 4, 16, AT_START
        yield 2, 2, 16, AT_START
    yield 1, 2, 16, AT_START
