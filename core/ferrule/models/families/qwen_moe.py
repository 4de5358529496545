"""Qwen2-MoE (with Qwen1.5-MoE) and Qwen3-MoE."""

from ferrule.checks import Count, Positive
from ferrule.models.blocks import Block
from ferrule.models.families.dense import Dense, LayerTypes, path, windows_of
from ferrule.models.families.sparse import ExpertCount, MixtureNames, mixture

_NAMES = MixtureNames(shared="mlp.shared_expert")


class QwenMoe(Dense, kw_only=True):
    num_experts: ExpertCount
    num_experts_per_tok: Positive
    moe_intermediate_size: Positive
    shared_expert_intermediate_size: Count = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: Positive = 1
    mlp_only_layers: list[int] | None = None
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096

    aliases = {"num_local_experts": "num_experts"}

    @property
    def window(self) -> int | None:
        return (self.use_sliding_window and self.sliding_window) or None

    def mlp(self, layer: int) -> Block:
        is_dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        if is_dense or not self.num_experts:
            return super().mlp(layer)
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        shared = self.shared_expert_intermediate_size
        block = mixture(self, layer, sizes, _NAMES, shared=shared, renormalise=self.norm_topk_prob)
        if shared:
            module = path(layer, "mlp.shared_expert_gate")
            block.shared_weight = self.linear(self.hidden_size, 1, [module])
        return block


class Qwen2Moe(QwenMoe, kw_only=True):
    """Qwen1.5-MoE and Qwen2-MoE."""

    num_key_value_heads: Positive | None = 16
    shared_expert_intermediate_size: Count = 5632
    qkv_bias: bool = True
    max_window_layers: int = 28
    layer_types: LayerTypes = None

    def features(self) -> set[str]:
        return {"qkv_bias"} if self.qkv_bias else set()

    def windows(self) -> list[int | None]:
        return windows_of(self.layer_types, self.window) or [
            self.window if layer % 2 == 0 and layer < self.max_window_layers else None
            for layer in range(self.num_hidden_layers)
        ]


class Qwen3Moe(QwenMoe, kw_only=True):
    """Qwen3 with experts."""

    num_key_value_heads: Positive | None = 4
    attention_bias: bool = False

    def features(self) -> set[str]:
        return {"qk_norm", "qkv_bias", "out_bias"} if self.attention_bias else {"qk_norm"}

    def windows(self) -> list[int | None]:
        return [self.window] * self.num_hidden_layers
