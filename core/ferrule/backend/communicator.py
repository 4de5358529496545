"""Collectives among the ranks of one group."""

import torch
import torch.distributed as dist
from torch import Tensor


class Communicator:
    """The reference is torch.distributed. Tensors are contiguous, and are cut along dimension 0."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = group.rank(), group.size()

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over all ranks, which may overwrite `x`."""
        dist.all_reduce(x, group=self.group)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """The rows of every rank, in rank order. All give the same number."""
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        dist.all_gather(list(out.chunk(self.size)), x, group=self.group)
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's equal share of the rows of the sum."""
        shares = list(x.chunk(self.size))
        out = torch.empty_like(shares[0])
        dist.reduce_scatter(out, shares, group=self.group)
        return out

    def all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Gives the next `sent[r]` rows to each rank r, and takes `received[r]` from it."""
        out = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x, received, sent, group=self.group)
        return out

    def send(self, x: Tensor, rank: int) -> None:
        dist.send(x, group=self.group, group_dst=rank)

    def receive(self, out: Tensor, rank: int) -> Tensor:
        dist.recv(out, group=self.group, group_src=rank)
        return out
