"""A norm that stands alone, because its result has several readers."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ferrule.backend.kernel import Kernel, Spec


@dataclass(frozen=True, kw_only=True)
class NormSpec(Spec):
    """An RMS norm over the last dimension, times a weight."""

    width: int
    eps: float

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.width,)}


class Norm(Kernel[NormSpec]):
    weight: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, width] to the same."""
        return F.rms_norm(x, [self.spec.width], self.weight, self.spec.eps)
