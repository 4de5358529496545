"""LoRA in two kernels, the second of which also does what follows a layer's product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import Adapters, Lora, LoraSpec, Platform, Weights
from ferrule_gpu import lora_tiles, rowwise
from ferrule_gpu.kernels import lora as kernels
from ferrule_gpu.launcher import launcher_of, refuse_wide_dtype

_GRAIN, _STRETCH = kernels.GRAIN.value, kernels.STRETCH.value


class GpuLora(Lora):
    handles = frozenset({"norm", "swiglu", "geglu", "post_norm", "scale", "residual"})

    ranks: Tensor
    spans: Tensor
    scaled_post_norm: Tensor

    def __init__(self, spec: LoraSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._launch = launcher_of(platform)
        self._eps = spec.norm.eps if spec.norm else 0.0
        self._gate = "silu" if spec.swiglu else "gelu" if spec.geglu else None
        self._scale = 1.0 if spec.post_norm else float(spec.scale)
        # The norm's weight goes into `down`, unless float16's narrow range might lose it.
        self._folded = spec.norm is not None and spec.dtype == torch.bfloat16
        self._sizes = {"K": spec.in_features, "SLOTS": spec.slots, "RANK": spec.rank}

    @classmethod
    def refuses(cls, spec: LoraSpec) -> str | None:
        return refuse_wide_dtype(spec)

    def pack(self, weights: Weights) -> Weights:
        spec, zeros = self.spec, weights["up"].new_zeros
        stretches = spec.product_width // spec.out_features, -(-spec.out_features // _STRETCH)
        packed = weights | {
            "ranks": zeros(spec.slots, dtype=torch.int32),
            "spans": zeros((spec.slots + 1, *stretches, 2), dtype=torch.int32),
        }
        if spec.post_norm:
            packed["scaled_post_norm"] = weights["post_norm_weight"].float() * spec.scale
        return packed

    @torch.inference_mode()
    def fill(self, slot: int, down: Tensor, up: Tensor) -> None:
        super().fill(slot, down, up)
        rank, width = len(down), self.spec.out_features
        if self._folded:
            self.down[slot, :rank] *= self.norm_weight
        self.ranks[slot].fill_(rank)
        used = self.up[slot, : max(rank, 1)].unflatten(1, (-1, width)) != 0
        used = F.pad(used, (0, -width % _STRETCH)).unflatten(2, (-1, _STRETCH)).any(3)
        firsts, ends = used.int().argmax(0), (used.cumsum(0).argmax(0) + 1) * used.any(0)
        self.spans[slot] = torch.stack([firsts, ends], dim=2)

    def __call__(
        self, x: Tensor, product: Tensor, adapters: Adapters | None, residual: Tensor | None = None
    ) -> Tensor:
        spec = self.spec
        if adapters is None:
            return self._after(product, residual)
        if spec.norm and not self._folded:
            x = rowwise.rms_norm(self._launch, x, self.norm_weight, self._eps)
        if spec.post_norm:
            y, eps = self._add(x, product, adapters, None), spec.post_norm.eps
            return rowwise.rms_norm(self._launch, y, self.scaled_post_norm, eps, residual)
        return self._add(x, product, adapters, residual)

    def _add(
        self, x: Tensor, product: Tensor, adapters: Adapters, residual: Tensor | None
    ) -> Tensor:
        return self._up(product, *self._down(x, adapters), adapters, residual)

    def _output(self, product: Tensor, residual: Tensor | None) -> tuple[Tensor, int]:
        """And how far in `Adapters.order` to go for the tokens that have no adapter."""
        out, tokens = residual, product.shape[0]
        if out is None:
            out = product.new_empty(tokens, self.spec.out_features) if self._gate else product
        # If nothing follows the sum, those are done already.
        return out, 0 if out is product and self._scale == 1 else tokens

    def _down(self, x: Tensor, adapters: Adapters) -> tuple[Tensor, Tensor | None]:
        """Each split's share of the product, and of any norm's squares."""
        spec, target, tokens = self.spec, self._launch.target, x.shape[0]
        tile = lora_tiles.down(target, tokens, spec.in_features, spec.rank)
        shares = tokens, tile.splits
        inner = x.new_empty((*shares, spec.rank + -spec.rank % _GRAIN), dtype=torch.float32)
        squares = inner.new_empty(shares) if self._folded else None
        groups = most_groups(tokens, spec.slots, tile.m)
        across = lora_tiles.across(target, tile, groups, spec.rank)
        self._launch(
            kernels.project_down,
            (across, tile.splits, groups),
            *(x, self.down, self.ranks, inner, squares, adapters.order, adapters.starts),
            SPLITS=tile.splits,
            AGAIN=across * tile.r < spec.rank,
            BM=tile.m,
            BR=tile.r,
            BK=tile.k,
            SLICES=tile.slices,
            STAGES=tile.stages,
            num_warps=tile.warps,
            **self._sizes,
        )
        return inner, squares

    def _up(
        self,
        product: Tensor,
        inner: Tensor,
        squares: Tensor | None,
        adapters: Adapters,
        residual: Tensor | None,
    ) -> Tensor:
        spec, (tokens, splits, _), n = self.spec, inner.shape, self.spec.out_features
        tile = lora_tiles.up(tokens, spec.rank)
        out, reach = self._output(product, residual)
        self._launch(
            kernels.project_up,
            (-(-n // tile.n), most_groups(tokens, spec.slots + 1, tile.m)),
            *(product, self.up, self.spans, out, inner, squares, adapters.order, adapters.starts),
            *(reach, self._eps, self._scale),
            N=n,
            SPLITS=splits,
            GATE=self._gate,
            RESIDUAL=residual is not None,
            BM=tile.m,
            BR=tile.r,
            BN=tile.n,
            num_warps=tile.warps,
            **self._sizes,
        )
        return out


def most_groups(tokens: int, slots: int, size: int) -> int:
    """At worst, one token opens a group in each slot."""
    opened = min(tokens, slots)
    return opened + (tokens - opened) // size
