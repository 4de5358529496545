"""The choice of experts on A2 and A3."""

import torch_npu
from torch import Tensor

from ferrule.backend import Groups, NormSpec, Router, RouterSpec, Weights
from ferrule_ascend.norm import refuse_norm, rms_norm

_UNGROUPED = Groups(number=1, kept=1, best=1)


class AscendRouter(Router):
    handles = frozenset({"bias", "sigmoid", "correction", "groups", "renormalise", "scale"})

    @classmethod
    def refuses(cls, spec: RouterSpec) -> str | None:
        groups = spec.groups or _UNGROUPED
        size = spec.experts // groups.number
        if spec.sigmoid and not spec.renormalise:
            return "always renormalises sigmoids"
        if groups.best > 2 or (size <= 2 and not _is_plain(spec)):
            return "needs groups of at least 3 experts, ranked by their best 1 or 2"
        if -(-size // 32) * 32 * groups.number > 2048 or spec.top_k > 1024:
            return "chooses at most 1024 of 2048 experts, with each group rounded up to 32"
        return refuse_norm(spec.norm)

    def pack(self, weights: Weights) -> Weights:
        return weights | {"weight": weights["weight"].float()}  # or each step would widen it

    def norm(self, x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
        return rms_norm(x, weight, spec)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        spec, groups = self.spec, self.spec.groups or _UNGROUPED
        logits = logits.nan_to_num()  # nothing says which ids a NaN would get
        if _is_plain(spec):
            weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, k=spec.top_k)
        else:
            weights, ids, _ = torch_npu.npu_moe_gating_top_k(
                logits,
                spec.top_k,
                norm_type=int(spec.sigmoid),
                bias=self.correction if spec.correction else None,
                group_count=groups.number,
                k_group=groups.kept,
                group_select_mode=groups.best - 1,
            )
        if spec.renormalise and not spec.sigmoid:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        return ids, weights if spec.scale == 1 else weights * spec.scale


def _is_plain(spec: RouterSpec) -> bool:
    return not (spec.sigmoid or spec.correction or spec.groups)
