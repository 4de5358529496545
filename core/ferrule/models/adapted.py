"""A linear layer that LoRA adapters can change."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ferrule.backend import Adapters, LayerSpec, LinearSpec, Lora, LoraSpec
from ferrule.models.operation import Operation, Source
from ferrule.models.stores import module_of


@dataclasses.dataclass(eq=False, kw_only=True)
class Adapted(Operation):
    """Its own kernel is a `Lora`."""

    base: Operation
    adapters: Adapters | None = None
    """Those of the step that is running."""

    @classmethod
    def around(cls, base: Operation, slots: int, rank: int) -> "Adapted":
        """Takes over all that the layer does after its product."""
        whole = base.spec
        assert isinstance(whole, LinearSpec)
        fields = {each.name: getattr(whole, each.name) for each in dataclasses.fields(LayerSpec)}
        spec = LoraSpec(**fields, slots=slots, rank=rank * len(base.sources["weight"].names))
        base.spec = LinearSpec(
            dtype=whole.dtype,
            in_features=whole.in_features,
            out_features=whole.product_width,
            norm=whole.norm,
            bias=whole.bias,
            format=whole.format,
        )
        empty = dict.fromkeys(("down", "up"), Source((), torch.zeros_like))
        adapted = cls(Lora, spec, {**base.sources, **empty}, base=base)
        adapted.name, adapted.layer = f"{base.name} adapters", base.layer
        return adapted

    @property
    def modules(self) -> list[str]:
        """Whose outputs are stacked in the product."""
        return [module_of(name) for name in self.sources["weight"].names]

    def parts(self) -> Iterator[Operation]:
        yield self.base
        yield self

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return self.run(x, self.base(x), self.adapters, residual)
