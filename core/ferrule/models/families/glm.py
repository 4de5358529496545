"""GLM-4, dense in two layouts, and GLM-4-MoE (GLM-4.5 and later). RoPE turns half of each head."""

from ferrule.checks import Count, Positive
from ferrule.models.blocks import Block
from ferrule.models.families.deepseek import corrected_routing
from ferrule.models.families.dense import Dense, Names
from ferrule.models.families.sparse import ExpertCount, mixture


class Glm(Dense, kw_only=True):
    """GLM-4-9B."""

    num_key_value_heads: Positive | None = 2
    head_dim: Positive | None = 128
    max_position_embeddings: Positive = 131072
    rms_norm_eps: float = 1.5625e-07
    attention_bias: bool = True

    names = Names(gate_up=("mlp.gate_up_proj",))
    rope_defaults = {"partial_rotary_factor": 0.5}

    def features(self) -> set[str]:
        return {"interleaved", "qkv_bias"} if self.attention_bias else {"interleaved"}


class Glm4(Glm, kw_only=True):
    """GLM-4-0414."""

    names = Glm.names._replace(
        after_mixer="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"
    )


class Glm4Moe(Glm, kw_only=True):
    """GLM-4.5 and later."""

    num_key_value_heads: Positive | None = 8
    head_dim: Positive | None = None
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    use_qk_norm: bool = False
    n_routed_experts: ExpertCount = 128
    num_experts_per_tok: Positive = 8
    moe_intermediate_size: Positive = 1408
    n_shared_experts: Count = 1
    first_k_dense_replace: Count = 1
    n_group: Positive = 1
    topk_group: Positive = 1
    routed_scaling_factor: float = 1.0
    norm_topk_prob: bool = True

    names = Names()

    def features(self) -> set[str]:
        has = {"qkv_bias": self.attention_bias, "qk_norm": self.use_qk_norm}
        return {name for name in has if has[name]}

    def mlp(self, layer: int) -> Block:
        if layer < self.first_k_dense_replace:
            return super().mlp(layer)
        sizes = self.n_routed_experts, self.num_experts_per_tok, self.moe_intermediate_size
        shared, scale = self.n_shared_experts * sizes[2], self.routed_scaling_factor
        routing = corrected_routing(self.n_group, self.topk_group, self.norm_topk_prob)
        return mixture(self, layer, sizes, shared=shared, scale=scale, **routing)
