"""A norm that stands alone, because its result has several readers."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend.kernel import Kernel, Spec


@dataclass(frozen=True, kw_only=True)
class NormSpec(Spec):
    """An RMS norm over the last dimension, times a weight."""

    width: int
    eps: float
    spans: tuple[int, ...] = ()
    """The widths of stretches that begin a row. Each is normed alone, and the rest is kept."""

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (sum(self.spans) or self.width,)}


class Norm(Kernel[NormSpec]):
    weight: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, width] to the same."""
        spec = self.spec
        if not spec.spans:
            return F.rms_norm(x, [spec.width], self.weight, spec.eps)
        *stretches, rest = x.split([*spec.spans, spec.width - len(self.weight)], dim=1)
        pairs = zip(stretches, self.weight.split(list(spec.spans)), strict=True)
        return torch.cat([*(F.rms_norm(u, w.shape, w, spec.eps) for u, w in pairs), rest], dim=1)
