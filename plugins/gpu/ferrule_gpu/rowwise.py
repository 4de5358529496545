"""The operations that take one row at a time."""

import itertools

import torch
import triton
from torch import Tensor

from ferrule.backend import Embedding, EmbeddingSpec, Norm, NormSpec
from ferrule_gpu.kernels import rowwise as kernels
from ferrule_gpu.launcher import Launcher, launcher_of, refuse_wide_dtype


class GpuEmbedding(Embedding):
    handles = frozenset({"scale"})

    @classmethod
    def refuses(cls, spec: EmbeddingSpec) -> str | None:
        return refuse_wide_dtype(spec)

    def __call__(self, token_ids: Tensor) -> Tensor:
        out = self.weight.new_empty(len(token_ids), self.spec.width)
        launch = launcher_of(self.platform)
        constants = {"SCALE": self.spec.scale, **_row(launch, self.spec.width)}
        launch(kernels.embed, (len(out),), token_ids, self.weight, out, **constants)
        return out


class GpuNorm(Norm):
    handles = frozenset({"spans"})

    @classmethod
    def refuses(cls, spec: NormSpec) -> str | None:
        return refuse_wide_dtype(spec)

    def __call__(self, x: Tensor) -> Tensor:
        spec, launch = self.spec, launcher_of(self.platform)
        if not spec.spans:
            return rms_norm(launch, x, self.weight, spec.eps)
        out, edges = torch.empty_like(x), tuple(itertools.accumulate(spec.spans))
        constants = _row(launch, max(*spec.spans, spec.width - edges[-1])) | {"WIDTH": spec.width}
        grid = x.shape[0], len(edges) + 1
        launch(kernels.norm_spans, grid, x, self.weight, out, spec.eps, EDGES=edges, **constants)
        return out


def rms_norm(
    launch: Launcher, x: Tensor, weight: Tensor | None, eps: float, residual: Tensor | None = None
) -> Tensor:
    """Adds the result to any `residual`, in place."""
    out = torch.empty_like(x) if residual is None else residual
    constants = {"RESIDUAL": residual is not None, **_row(launch, x.shape[1])}
    launch(kernels.rms_norm, (x.shape[0],), x, weight, out, eps, **constants)
    return out


def prepare(
    launch: Launcher,
    x: Tensor,
    codes: torch.dtype | None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    order: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A quantised product's input: normed, in the weights' order, and rounded to 8-bit `codes`.

    Each step is optional. Codes come with a float32 scale for each row.
    """
    if codes is None and norm_weight is None and order is None:
        return x, None
    out = torch.empty_like(x, dtype=codes)
    scales = x.new_empty(len(x), dtype=torch.float32) if codes else None
    constants = _row(launch, x.shape[1])
    if constants["BLOCK"] > 2**13:
        constants["num_warps"] = 16
    launch(kernels.prepare, (len(x),), x, norm_weight, order, out, scales, eps, **constants)
    return out, scales


def gate(launch: Launcher, pairs: Tensor, kind: str) -> Tensor:
    """Gates and values alternate along each row."""
    out = pairs.new_empty(pairs.shape[0], pairs.shape[1] // 2)
    rows, width = out.shape
    launch(kernels.gate, (rows, -(-width // 1024)), pairs, out, GATE=kind, WIDTH=width, BLOCK=1024)
    return out


def _row(launch: Launcher, width: int) -> dict[str, int]:
    """A program takes a whole row, at 16 or 32 bytes a thread."""
    block = triton.next_power_of_2(width)
    warps = min(max(block // (8 * launch.target.warp_size), 1), 8)
    return {"WIDTH": width, "BLOCK": block, "num_warps": warps}
