"""Experts as two grouped products, over rows that the device sorts by expert."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from ferrule.backend import Experts, ExpertsSpec, Weights
from ferrule_ascend.linear import TILE, to_nz

Product = Callable[..., Tensor]
"""Of the sorted rows with a named weight. Its keywords go to the operator."""


class AscendExperts(Experts):
    handles = frozenset({"weights_input", "bias", "clamp", "scale"})
    capturable = True

    @classmethod
    def refuses(cls, spec: ExpertsSpec) -> str | None:
        if spec.experts > 1024 or spec.top_k > 512:
            return "needs at most 1024 experts, and at most 512 for a token"
        if max(spec.width, 2 * spec.inner) >= 65536:
            return "needs weights with sides under 65536"
        return None

    def pack(self, weights: Weights) -> Weights:
        return weights | {name: self.as_operand(weights[name]) for name in self.spec.matrices}

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, residual: Tensor) -> Tensor:
        spec = self.spec
        rows, places, ends, _ = torch_npu.npu_moe_init_routing_v2(
            x,
            ids,
            active_num=ids.numel(),
            expert_num=spec.experts,
            active_expert_range=[0, spec.experts],
            expert_tokens_num_flag=True,
        )
        if spec.weights_input:
            rows.mul_(_sorted(weights, places)[:, None])
            weights = torch.ones_like(weights)
        owners = _sorted(ids, places) if spec.bias else None
        rows = self.transform(rows, functools.partial(self._product, ends.long(), owners))
        return residual.add_(self.combine(rows, places, weights.to(x.dtype)), alpha=spec.scale)

    def as_operand(self, weight: Tensor) -> Tensor:
        """[experts, inputs, outputs]"""
        return weight.contiguous().mT

    def transform(self, rows: Tensor, product: Product) -> Tensor:
        """Each row through its expert."""
        return product("down", self.gate(product("gate_up", rows)))

    def gate(self, y: Tensor) -> Tensor:
        if (clamp := self.spec.clamp) is None:
            return torch_npu.npu_swiglu(y)
        return torch_npu.npu_clipped_swiglu(
            y, alpha=clamp.slope, limit=clamp.limit, bias=1.0, interleaved=False
        )

    def combine(self, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum of its rows."""
        return torch_npu.npu_moe_token_unpermute(rows, places, weights)

    def _product(
        self, ends: Tensor, owners: Tensor | None, name: str, rows: Tensor, **more: Any
    ) -> Tensor:
        """The operator is documented for one row of bias only, and not one for each expert."""
        (y,) = torch_npu.npu_grouped_matmul(
            [rows], [getattr(self, name)], group_list=ends, group_type=0, split_item=2, **more
        )
        return (
            y if owners is None else y.add_(getattr(self, f"{name}_bias").index_select(0, owners))
        )


class Experts310P(AscendExperts):
    """Only the sort and the products are documented for this chip."""

    gate = Experts.gate

    @classmethod
    def refuses(cls, spec: ExpertsSpec) -> str | None:
        if spec.dtype != torch.float16 or spec.width % TILE or spec.inner % TILE:
            return "needs float16, and widths that are multiples of 16"
        return super().refuses(spec)

    def as_operand(self, weight: Tensor) -> Tensor:
        return to_nz(weight.mT.contiguous())

    def combine(self, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        by_token = rows.index_select(0, places).unflatten(0, weights.shape)
        return by_token.mul_(weights[..., None]).sum(dim=1)


def _sorted(values: Tensor, places: Tensor) -> Tensor:
    """From [tokens, top_k] to the order of the rows."""
    return values.new_empty(len(places)).scatter_(0, places.long(), values.flatten())
