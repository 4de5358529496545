"""LoRA in the kernels of csrc/gpu/lora.cu, while the cost is latency."""

from typing import NamedTuple

import torch
from torch import Tensor

from ferrule.backend import Adapters, LoraSpec, Platform
from ferrule_gpu import Target
from ferrule_gpu.lora import GpuLora, most_groups

MAX_TOKENS = 256
MAX_RANK = 192
"""Beyond it Triton's wider tiles of ranks take fewer trips to memory."""
SPARE_BYTES = 2**13
"""Of a processor's shared memory: for a block of `down`, two of `up` and one of a norm."""
_GROUP, _RANKS, _PASS, _COLUMNS = 8, 16, 1024, 64


class LoraTile(NamedTuple):
    """csrc/gpu/lora.cu says what these mean."""

    passes: int
    ahead: bool
    warps: int
    rounds: int
    shared_percent: int


def choose(target: Target, spec: LoraSpec, tokens: int, beside_ring: bool) -> LoraTile:
    # The next layer starts once all of `up` has, and eight warps a processor fit beside a ring.
    warps = -(-tokens // _GROUP) * -(-spec.out_features // _COLUMNS)
    rounds = next((each for each in (1, 2) if warps <= 8 * each * target.processors), 4)
    if not beside_ring:
        return LoraTile(1, False, 4, rounds, 0)
    # `down` has the whole of the base's time, and fewer splits leave less for `up` to do.
    passes = 4 if spec.product_width >= 4 * spec.in_features else 2
    # A processor divides its memory anew only when it is empty, so these ask for what a ring needs.
    return LoraTile(passes, True, 4, rounds, 100)


class CudaLora(GpuLora):
    handles = frozenset({"norm", "swiglu", "geglu", "post_norm", "scale", "residual"})

    def __init__(self, spec: LoraSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._launch.spare_bytes = SPARE_BYTES

    @classmethod
    def refuses(cls, spec: LoraSpec) -> str | None:
        if spec.in_features % 128 or spec.out_features % 8:
            return "needs a multiple of 128 inputs, and of 8 outputs"
        if spec.rank > MAX_RANK:
            return f"needs at most {MAX_RANK} ranks in a layer"
        if (spec.swiglu or spec.geglu) and spec.residual:
            return "does not both gate and add a residual"
        return super().refuses(spec)

    def _add(
        self, x: Tensor, product: Tensor, adapters: Adapters, residual: Tensor | None
    ) -> Tensor:
        spec, launch, (tokens, k), n = self.spec, self._launch, x.shape, self.spec.out_features
        if tokens > MAX_TOKENS:
            return super()._add(x, product, adapters, residual)
        tile = choose(launch.target, spec, tokens, launch.settled() is product)
        ahead = tile.ahead and (self._folded or not spec.norm)  # or else x is newer than the base
        groups, splits = most_groups(tokens, spec.slots, _GROUP), -(-k // (tile.passes * _PASS))
        shape = groups, -(-spec.rank // _RANKS), splits, _GROUP, _RANKS
        inner = x.new_empty(shape, dtype=torch.float32)
        squares = inner.new_empty(groups, splits, _GROUP) if self._folded else None
        common = inner, squares, adapters.order, adapters.starts, spec.slots
        launch.call_native(
            "lora_down",
            spec.dtype,
            *(x, self.down, self.ranks, *common, groups),
            *(k, spec.rank, splits, tile.passes, ahead, tile.shared_percent),
        )
        out, reach = self._output(product, residual)
        launch.call_native(
            "lora_up",
            spec.dtype,
            *(product, self.up, self.spans, out, *common),
            *(most_groups(tokens, spec.slots + 1, _GROUP), reach, n, k, spec.rank, splits),
            *(self._gate or "", residual is not None, self._eps, self._scale),
            *(tile.warps, tile.rounds, tile.shared_percent),
        )
        return out
