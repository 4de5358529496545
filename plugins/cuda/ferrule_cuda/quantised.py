"""Quantised linear layers in CUDA C++. What those kernels do not take is left to Triton's."""

import torch
from torch import Tensor

from ferrule.backend import LinearSpec
from ferrule_cuda import quantised_tiles
from ferrule_cuda.quantised_tiles import STEP
from ferrule_gpu import rowwise
from ferrule_gpu.native import MAX_ROWS, NativeLinear
from ferrule_gpu.quantised import GpuQuantisedLinear

_INPUT_CODES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


class CudaQuantisedLinear(GpuQuantisedLinear):
    """Widens the weights in registers, for a few rows."""

    handles = NativeLinear.handles | {"fp8", "int8", "int4", "groups", "zeros", "order"}

    @classmethod
    def refuses(cls, spec: LinearSpec) -> str | None:
        n, k = spec.matrices["weight"]
        if n % 32 or k % STEP or k < 2 * STEP:
            return f"needs a multiple of 32 outputs, and of {STEP} inputs from {2 * STEP} up"
        if spec.format and (spec.format.group or 0) % STEP:
            return f"needs groups of {STEP} or more"
        if spec.swiglu and spec.residual:
            return "does not both gate and add a residual"
        return super().refuses(spec)

    def _product(self, x: Tensor, residual: Tensor | None) -> Tensor:
        spec, form, launch, rows = self.spec, self._format, self._launch, len(x)
        if rows > MAX_ROWS:
            return super()._product(x, residual)
        norm_weight = self.weights.get("norm_weight")
        # In float16, the input times the norm's weight might overflow before the norm's factor.
        if form.order or spec.dtype == torch.float16:
            x, _ = rowwise.prepare(launch, x, None, norm_weight, self._eps, self.weight_order)
            norm_weight = None
        out = self._output(x, residual)
        launch.call_native(
            "quantised_linear",
            spec.dtype,
            *(x, norm_weight, self.weight, self.weight_scales, self.bias, out),
            *(form.codes, form.group or 0, form.zeros),
            *(rows, self._n, self._k, spec.swiglu, residual is not None, self._eps),
            *quantised_tiles.few_rows(launch.target, form.codes, rows, self._n, self._k),
        )
        return out


class HopperQuantisedLinear(CudaQuantisedLinear):
    """Rounds more rows to 8 bits, for the warpgroup instructions, if the format allows it."""

    def _product(self, x: Tensor, residual: Tensor | None) -> Tensor:
        spec, form, launch, rows = self.spec, self._format, self._launch, len(x)
        codes = _INPUT_CODES.get(form.codes)
        if rows <= MAX_ROWS or not (codes and form.narrow_inputs) or form.group or form.zeros:
            return super()._product(x, residual)
        out, norm_weight = self._output(x, residual), self.weights.get("norm_weight")
        rounded = rowwise.prepare(launch, x, codes, norm_weight, self._eps, self.weight_order)
        launch.call_native(
            "quantised_matmul",
            spec.dtype,
            *(*rounded, self.weight, self.weight_scales, self.bias, out, form.codes),
            *(rows, self._n, self._k, spec.swiglu, residual is not None),
            *quantised_tiles.many_rows(launch.target, rows, self._n, self._k),
            launch.target.processors,
        )
        return out
