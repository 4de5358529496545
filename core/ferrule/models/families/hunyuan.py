"""HunYuan, dense and with experts. Its queries and keys are normed after RoPE."""

import dataclasses

from ferrule.backend import AttentionSpec
from ferrule.checks import Positive
from ferrule.errors import FerruleError
from ferrule.models.blocks import Block
from ferrule.models.families.dense import Dense, Names
from ferrule.models.families.sparse import ExpertCount, MixtureNames, mixture

_NAMES = MixtureNames(router=("mlp.gate.wg",), shared="mlp.shared_mlp")


class Hunyuan(Dense, kw_only=True):
    """HunYuan, dense."""

    max_position_embeddings: Positive = 2048
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False

    names = Names(qk_norms=("self_attn.query_layernorm", "self_attn.key_layernorm"))
    aliases = {"attention_head_dim": "head_dim"}
    fixed = {
        **dict.fromkeys(("use_cla", "use_mla", "mlp_bias"), (False,)),
        **dict.fromkeys(("use_qk_norm", "use_rotary_pos_emb"), (True,)),
    }

    def features(self) -> set[str]:
        return {"qk_norm", "qkv_bias", "out_bias"} if self.attention_bias else {"qk_norm"}

    def attention_spec(self, layer: int) -> AttentionSpec:
        return dataclasses.replace(super().attention_spec(layer), late_norm=True)


class HunyuanMoe(Hunyuan, kw_only=True):
    """HunYuan with experts."""

    num_experts: ExpertCount | list[ExpertCount] = 1
    moe_topk: Positive | list[Positive] = 1

    fixed = {
        **Hunyuan.fixed,
        **dict.fromkeys(("use_mixed_mlp_moe", "norm_topk_prob"), (True,)),
        "group_limited_greedy": (False,),
        "moe_layer_num_skipped": (0,),
        "routed_scaling_factor": (1,),
    }

    def mlp(self, layer: int) -> Block:
        count, top_k = (self._of(layer, name) for name in ("num_experts", "moe_topk"))
        inner = self.intermediate_size
        return mixture(self, layer, (count, top_k, inner), _NAMES, shared=inner, renormalise=True)

    def _of(self, layer: int, name: str) -> int:
        if isinstance(value := getattr(self, name), int):
            return value
        if len(value) != self.num_hidden_layers:
            raise FerruleError(f"{name} must have num_hidden_layers entries")
        return value[layer]
