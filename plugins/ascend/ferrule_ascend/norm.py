"""The RMS norm, alone or as part of another kernel."""

import torch_npu
from torch import Tensor

from ferrule.backend import Norm, NormSpec


def rms_norm(x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
    normed, _ = torch_npu.npu_rms_norm(x, weight, spec.eps)
    return normed


def refuse_norm(spec: NormSpec | None) -> str | None:
    if spec and spec.features:
        return f"does not handle a norm with {', '.join(sorted(spec.features))}"
    if spec and spec.width * spec.dtype.itemsize < 32:  # a limit of the 310P
        return "needs a norm over at least 32 bytes"
    return None


class AscendNorm(Norm):
    @classmethod
    def refuses(cls, spec: NormSpec) -> str | None:
        return refuse_norm(spec)

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.spec)
