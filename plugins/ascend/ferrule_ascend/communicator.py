"""Collectives over HCCL."""

import torch.distributed as dist
from torch import Tensor

from ferrule.backend import Communicator


class HcclCommunicator(Communicator):
    """Whole tensors, since torch_npu copies a list of them through a buffer."""

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        dist.all_gather_single(out, x, group=self.group)
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        dist.reduce_scatter_single(out, x, group=self.group)
        return out
