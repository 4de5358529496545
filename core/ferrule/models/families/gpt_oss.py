"""gpt-oss: sinks, a short window in every other layer, and clamped experts with biases."""

import dataclasses

from ferrule.backend import AttentionSpec, Clamp
from ferrule.checks import Positive
from ferrule.models.blocks import Block
from ferrule.models.families.dense import Dense, LayerTypes, path, windows_of
from ferrule.models.families.sparse import ExpertCount, MixtureNames, mixture, transposed
from ferrule.models.operation import Source

_YARN = {"type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Dense, kw_only=True):
    """gpt-oss."""

    num_key_value_heads: Positive | None = 8
    head_dim: Positive | None = 64
    max_position_embeddings: Positive = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: Positive | None = 128
    layer_types: LayerTypes = None
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: Positive = 4
    swiglu_limit: float = 7.0

    rope_defaults = {"rope_theta": 15e4, "rope_scaling": _YARN}

    def features(self) -> set[str]:
        return {"qkv_bias", "out_bias"} if self.attention_bias else set()

    def windows(self) -> list[int | None]:
        by_turns = [None if i % 2 else self.sliding_window for i in range(self.num_hidden_layers)]
        return windows_of(self.layer_types, self.sliding_window) or by_turns

    def attention_spec(self, layer: int) -> AttentionSpec:
        return dataclasses.replace(super().attention_spec(layer), sinks=True)

    def mlp(self, layer: int) -> Block:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        module = path(layer, "mlp.experts")
        sources, width = transposed(module), 2 * self.intermediate_size
        halves = [*range(0, width, 2), *range(1, width, 2)]  # each gate is saved beside its value
        sources["gate_up"] = sources["gate_up"]._replace(rows=halves)
        sources["gate_up_bias"] = Source((f"{module}.gate_up_proj_bias",), lambda x: x[:, halves])
        sources["down_bias"] = Source((f"{module}.down_proj_bias",))
        return mixture(
            *(self, layer, sizes, MixtureNames(router=("mlp.router",))),
            stacked=sources,
            expert_features={"bias": True, "clamp": Clamp(self.swiglu_limit, 1.702)},
            bias=True,
            renormalise=True,
        )
