"""Low-rank additions to a linear layer, with any mix of adapters in a step."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend.linear import Layer, LayerSpec
from ferrule.backend.step import Adapters


@dataclass(frozen=True, kw_only=True)
class LoraSpec(LayerSpec):
    """It finishes a layer whose `Linear` has only the norm, the product and the bias.

    So any kernel, in any format, can be the base of an adapter.
    """

    slots: int
    rank: int
    """The most in a slot. Projections that share a layer have their ranks side by side."""

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        widths = {"down": self.in_features, "up": self.product_width}
        return super().weight_shapes | {x: (self.slots, self.rank, n) for x, n in widths.items()}


class Lora(Layer[LoraSpec]):
    """`load` is given empty slots."""

    down: Tensor
    up: Tensor

    def fill(self, slot: int, down: Tensor, up: Tensor) -> None:
        """From [r, in_features] and [r, product_width], where r may be zero. Never in a graph."""
        for kept, new in (self.down, down), (self.up, up):
            kept[slot] = F.pad(new, (0, 0, 0, self.spec.rank - len(new)))

    def __call__(
        self, x: Tensor, product: Tensor, adapters: Adapters | None, residual: Tensor | None = None
    ) -> Tensor:
        """Adds norm(x) @ down.T @ up to the base's product, and goes on as a `Linear` would.

        The result may overwrite `product` or `residual`.
        """
        if adapters is not None:
            spec, inner = self.spec, F.linear(self._before(x), self.down.flatten(0, 1))
            owners = torch.arange(spec.slots * spec.rank, device=x.device) // spec.rank
            inner.masked_fill_(adapters.slots[:, None] != owners, 0)
            product = product.addmm_(inner, self.up.flatten(0, 1))
        return self._after(product, residual)
