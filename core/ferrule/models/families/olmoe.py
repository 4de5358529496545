"""OLMoE, which norms its queries and keys across all heads."""

import dataclasses

from ferrule.backend import Norm
from ferrule.checks import Positive
from ferrule.models.blocks import Attention, Block
from ferrule.models.families.dense import Dense, path
from ferrule.models.families.sparse import ExpertCount, mixture
from ferrule.models.operation import Operation, Source


class Olmoe(Dense, kw_only=True):
    """OLMoE."""

    max_position_embeddings: Positive = 4096
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    num_experts: ExpertCount = 64
    num_experts_per_tok: Positive = 8
    norm_topk_prob: bool = False

    fixed = {"clip_qkv": (), "sliding_window": ()}

    def features(self) -> set[str]:
        return {"qkv_bias", "out_bias"} if self.attention_bias else set()

    def mixer(self, layer: int) -> Block:
        q, k = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        spec = dataclasses.replace(self.norm(q + 2 * k), spans=(q, k))
        gains = Source(tuple(path(layer, f"{name}.weight") for name in self.names.qk_norms))
        norm = Operation(Norm, spec, {"weight": gains})
        return Attention(self.qkv(layer), self.attention(layer), self.attention_output(layer), norm)

    def mlp(self, layer: int) -> Block:
        sizes = self.num_experts, self.num_experts_per_tok, self.intermediate_size
        return mixture(self, layer, sizes, renormalise=self.norm_topk_prob)
