"""Llama 4's text model: attention within chunks, and every fourth layer over all without RoPE."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor

from ferrule.backend import AttentionSpec, Step
from ferrule.checks import Positive
from ferrule.errors import FerruleError
from ferrule.models.blocks import Attention, Block
from ferrule.models.families.dense import Dense, Names, path
from ferrule.models.families.sparse import ExpertCount, MixtureNames, mixture, transposed
from ferrule.models.operation import Operation, Source
from ferrule.models.rope import Rope

_MIXTURE = MixtureNames(
    router=("feed_forward.router",),
    experts="feed_forward.experts",
    shared="feed_forward.shared_expert",
)


@dataclasses.dataclass(kw_only=True)
class SharpenedAttention(Attention):
    """Its queries grow with the logarithm of their position."""

    query_width: int
    stride: int
    growth: float

    def project(self, x: Tensor, step: Step) -> Tensor:
        qkv = super().project(x, step)
        factor = ((step.positions + 1) // self.stride).float().log1p() * self.growth + 1
        qkv[:, : self.query_width] *= factor[:, None]
        return qkv


class Llama4(Dense, kw_only=True):
    """Llama 4, text only."""

    num_key_value_heads: Positive | None = 8
    head_dim: Positive | None = 128
    max_position_embeddings: Positive = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    intermediate_size_mlp: Positive = 16384
    num_local_experts: ExpertCount = 16
    num_experts_per_tok: Positive = 1
    moe_layers: list[int] | None = None
    interleave_moe_layer_step: Positive = 1
    use_qk_norm: bool = True
    no_rope_layers: list[int] | None = None
    """Despite its name, 1 for a layer with RoPE."""
    no_rope_layer_interval: Positive = 4
    attention_chunk_size: Positive | None = 8192
    layer_types: list[Literal["full_attention", "chunked_attention"]] | None = None
    attn_temperature_tuning: bool | int = True
    floor_scale: Positive = 8192
    attn_scale: float = 0.1

    names = Names(
        gate_up=("feed_forward.gate_proj", "feed_forward.up_proj"), down="feed_forward.down_proj"
    )
    rope_defaults = {"rope_theta": 5e5}

    def features(self) -> set[str]:
        return {"interleaved", "qkv_bias", "out_bias"} if self.attention_bias else {"interleaved"}

    def rope(self, layer: int) -> Rope:
        if not self._turns(layer):
            return Rope(self.head_size)
        rope = super().rope(layer)
        # The norm follows RoPE. With no weight, it can come first if it takes the magnitude away.
        return dataclasses.replace(rope, magnitude=1) if self.use_qk_norm else rope

    def attention_spec(self, layer: int) -> AttentionSpec:
        turns = self._turns(layer)
        chunked = self.layer_types[layer] == "chunked_attention" if self.layer_types else turns
        return dataclasses.replace(
            super().attention_spec(layer),
            qk_norm=self.norm(self.head_size) if turns and self.use_qk_norm else None,
            chunk=self.attention_chunk_size if chunked else None,
        )

    def attention(self, layer: int) -> Operation:
        ones = dict.fromkeys(("q_norm", "k_norm"), Source((), torch.ones_like))
        attention = super().attention(layer)
        return dataclasses.replace(attention, sources={**attention.sources, **ones})

    def mixer(self, layer: int) -> Block:
        if self._turns(layer) or not self.attn_temperature_tuning:
            return super().mixer(layer)
        return SharpenedAttention(
            *(self.qkv(layer), self.attention(layer), self.attention_output(layer)),
            query_width=self.num_attention_heads * self.head_size,
            stride=self.floor_scale,
            growth=self.attn_scale,
        )

    def mlp(self, layer: int) -> Block:
        is_sparse = (layer + 1) % self.interleave_moe_layer_step == 0
        if not (is_sparse if self.moe_layers is None else layer in self.moe_layers):
            return self.dense_mlp(layer, self.intermediate_size_mlp)
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return mixture(
            *(self, layer, sizes, _MIXTURE),
            shared=self.intermediate_size,
            stacked=transposed(path(layer, _MIXTURE.experts)),
            expert_features={"weights_input": True},
            sigmoid=True,
        )

    def _turns(self, layer: int) -> bool:
        if not self.no_rope_layers:
            return (layer + 1) % self.no_rope_layer_interval != 0
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise FerruleError("no_rope_layers must have num_hidden_layers entries")
        return bool(self.no_rope_layers[layer])
