"""Sampling filters on A2 and A3."""

import torch
import torch_npu
from torch import Tensor

from ferrule.backend import Filters, Sampler


class AscendSampler(Sampler):
    def filter(self, scores: Tensor, by: Filters) -> Tensor:
        """Each filter comes down to a lowest score, so that ties stay, as the operator's do not.

        The operator takes no k above 1024, and only the device knows k, so top-k is a sort.
        """
        ranked = scores.sort(dim=-1, descending=True).values
        by_min_p = ranked[:, :1] + by.min_p.log()[:, None]
        floor = torch.maximum(by_min_p, ranked.gather(1, by.top_k.long()[:, None] - 1))
        nucleus = torch_npu.npu_top_k_top_p(_from(floor, ranked), p=by.top_p, k=None)
        by_top_p = nucleus.masked_fill(nucleus == -torch.inf, torch.inf).amin(dim=-1, keepdim=True)
        return _from(torch.where(by.top_p[:, None] < 1, by_top_p, floor), scores)


def _from(floor: Tensor, scores: Tensor) -> Tensor:
    return scores.masked_fill(scores < floor, -torch.inf)
