"""A linear layer whose weights stay quantised."""

from torch import Tensor

from ferrule.backend import LinearSpec, Platform, Quantised, Weights
from ferrule_gpu import packing
from ferrule_gpu.linear import GpuLinear


class GpuQuantisedLinear(GpuLinear):
    """packing.py gives the layout of `weight`, `weight_scales` and `weight_order`.

    Each gate's row and bias lie beside its value's. The norm's weight stays apart.
    """

    handles = GpuLinear.handles | packing.FEATURES

    weight_scales: Tensor
    weight_order: Tensor | None = None

    def __init__(self, spec: LinearSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        assert spec.format is not None
        self._format, self._folded = spec.format, False
        self._scales_result |= spec.scale != 1 and spec.format.codes == "fp4"

    @classmethod
    def refuses(cls, spec: LinearSpec) -> str | None:
        return packing.refuse_format(spec) or super().refuses(spec)

    def pack(self, weights: Weights) -> Weights:
        matrix = Quantised.named(weights, "weight")
        rest = {name: weights[name] for name in weights.keys() - matrix.as_weights("weight").keys()}
        if self._folds_scale:
            matrix = matrix._replace(scales=matrix.scales * self.spec.scale)
        matrix = packing.pack(matrix, self._format, paired=self._gate is not None)
        return super().pack(rest) | matrix.as_weights("weight")
