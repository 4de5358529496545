"""Recurrent layers on 310P, whose state lies in an attention cache that is marked as NZ."""

from torch import Tensor
from torch.utils import dlpack

from ferrule.backend import Recurrent


class Recurrent310P(Recurrent):
    """The reference, over the same bytes without the mark. NZ keeps each block's bytes together.

    torch_npu keeps the format with the storage, and would untile any view of it as float16.
    """

    handles = frozenset({"conv_bias", "delta", "norm"})

    @property
    def blocks(self) -> Tensor:
        return self._blocks

    @blocks.setter
    def blocks(self, lent: Tensor) -> None:
        self._blocks = dlpack.from_dlpack(lent)
