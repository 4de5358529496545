"""The lookup of tokens."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ferrule.backend.kernel import Kernel, Spec


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec(Spec):
    vocab_size: int
    width: int
    scale: float = 1.0

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.vocab_size, self.width)}


class Embedding(Kernel[EmbeddingSpec]):
    """The first kernel of a step. A tied head is given the same weight tensor."""

    weight: Tensor

    def __call__(self, token_ids: Tensor) -> Tensor:
        """int32 [tokens] to [tokens, width]."""
        x = F.embedding(token_ids, self.weight)
        return x if self.spec.scale == 1 else x.mul_(self.spec.scale)
