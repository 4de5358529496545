"""ERNIE 4.5, dense and with experts."""

from ferrule.checks import Count, Positive
from ferrule.models.blocks import Block
from ferrule.models.families.dense import Dense
from ferrule.models.families.sparse import ExpertCount, MixtureNames, mixture

_NAMES = MixtureNames(
    correction=tuple(f"mlp.{x}moe_statics.e_score_correction_bias" for x in ("", "gate."))
)


class Ernie(Dense, kw_only=True):
    """ERNIE 4.5, dense."""

    num_key_value_heads: Positive | None = 2
    head_dim: Positive | None = 128
    max_position_embeddings: Positive = 131072
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    use_bias: bool = False

    rope_defaults = {"rope_theta": 5e5}

    def features(self) -> set[str]:
        return {"interleaved"} | ({"qkv_bias", "out_bias", "mlp_bias"} if self.use_bias else set())


class ErnieMoe(Ernie, kw_only=True):
    """ERNIE 4.5 with experts."""

    num_key_value_heads: Positive | None = 4
    head_dim: Positive | None = None
    moe_num_experts: ExpertCount = 64
    moe_k: Positive = 6
    moe_intermediate_size: Positive = 1536
    moe_num_shared_experts: Count = 2
    moe_layer_start_index: Count = 1
    moe_layer_end_index: int = -1
    moe_layer_interval: Positive = 1

    fixed = {
        "use_bias": (False,),
        "moe_gate_act": ("softmax",),
        "moe_norm_min": (1e-12,),
        "moe_use_aux_free": (True,),
    }

    def mlp(self, layer: int) -> Block:
        last = (
            self.num_hidden_layers if self.moe_layer_end_index == -1 else self.moe_layer_end_index
        )
        if (layer + 1) % self.moe_layer_interval or not self.moe_layer_start_index <= layer <= last:
            return super().mlp(layer)
        sizes = self.moe_num_experts, self.moe_k, self.moe_intermediate_size
        shared = self.moe_num_shared_experts * self.moe_intermediate_size
        return mixture(self, layer, sizes, _NAMES, shared=shared, correction=True, renormalise=True)
