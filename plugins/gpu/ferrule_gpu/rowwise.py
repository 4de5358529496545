"""The operations that take one row at a time."""

import torch
import triton
from torch import Tensor

from ferrule.backend import Embedding, EmbeddingSpec, Norm, NormSpec
from ferrule_gpu.kernels import rowwise as kernels
from ferrule_gpu.launcher import Launcher, launcher_of, refuse_wide_dtype


class GpuEmbedding(Embedding):
    @classmethod
    def refuses(cls, spec: EmbeddingSpec) -> str | None:
        return refuse_wide_dtype(spec)

    def __call__(self, token_ids: Tensor) -> Tensor:
        out = self.weight.new_empty(len(token_ids), self.spec.width)
        launch = launcher_of(self.platform)
        launch(kernels.embed, (len(out),), token_ids, self.weight, out, **_row(launch, out))
        return out


class GpuNorm(Norm):
    @classmethod
    def refuses(cls, spec: NormSpec) -> str | None:
        return refuse_wide_dtype(spec)

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(launcher_of(self.platform), x, self.weight, self.spec.eps)


def rms_norm(launch: Launcher, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    out = torch.empty_like(x)
    launch(kernels.rms_norm, (x.shape[0],), x, weight, out, eps, **_row(launch, x))
    return out


def swiglu(launch: Launcher, pairs: Tensor) -> Tensor:
    """Gates and values alternate along each row."""
    out = pairs.new_empty(pairs.shape[0], pairs.shape[1] // 2)
    rows, width = out.shape
    launch(kernels.swiglu, (rows, -(-width // 1024)), pairs, out, WIDTH=width, BLOCK=1024)
    return out


def _row(launch: Launcher, x: Tensor) -> dict[str, int]:
    """A program takes a whole row, at 16 or 32 bytes a thread."""
    block = triton.next_power_of_2(x.shape[1])
    warps = min(max(block // (8 * launch.target.warp_size), 1), 8)
    return {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": warps}
