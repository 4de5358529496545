"""Gemma 2, and Gemma 3's text model: norms on both sides of each block, and many short windows."""

import dataclasses
from typing import Any, Literal

from ferrule.backend import AttentionSpec, EmbeddingSpec
from ferrule.checks import Positive
from ferrule.models.decoder import Decoder
from ferrule.models.families.dense import Dense, LayerTypes, Names, windows_of
from ferrule.models.rope import Rope


class Gemma2(Dense, kw_only=True):
    """Gemma 2."""

    vocab_size: Positive = 256000
    num_attention_heads: Positive = 8
    num_key_value_heads: Positive | None = 4
    head_dim: Positive | None = 256
    max_position_embeddings: Positive = 8192
    hidden_act: Any = None
    """Published configs have it, but the next field overrules it."""
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window: Positive | None = 4096
    sliding_window_pattern: Positive = 2
    layer_types: LayerTypes = None
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0

    names = Names(
        after_mixer="post_attention_layernorm",
        before_mlp="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
    )
    fixed = {"use_bidirectional_attention": (False,)}

    def features(self) -> set[str]:
        biases = {"qkv_bias", "out_bias"} if self.attention_bias else set()
        return {"geglu", "norms_from_zero"} | biases

    def windows(self) -> list[int | None]:
        return windows_of(self.layer_types, self.sliding_window) or [
            self.sliding_window if (layer + 1) % self.sliding_window_pattern else None
            for layer in range(self.num_hidden_layers)
        ]

    def decoder(self) -> Decoder:
        return dataclasses.replace(super().decoder(), soft_cap=self.final_logit_softcapping)

    def embedding_spec(self) -> EmbeddingSpec:
        return dataclasses.replace(super().embedding_spec(), scale=self.hidden_size**0.5)

    def attention_spec(self, layer: int) -> AttentionSpec:
        scale, cap = self.query_pre_attn_scalar**-0.5, self.attn_logit_softcapping or None
        return dataclasses.replace(super().attention_spec(layer), scale=scale, soft_cap=cap)


class Gemma3(Gemma2, kw_only=True):
    """Gemma 3, text only."""

    vocab_size: Positive = 262208
    max_position_embeddings: Positive = 131072
    sliding_window_pattern: Positive = 6
    attn_logit_softcapping: None = None
    final_logit_softcapping: float | None = None
    rope_local_base_freq: float = 1e4
    rope_parameters: dict[Literal["full_attention", "sliding_attention"], dict[str, Any]] | None = (
        None
    )

    rope_defaults = {"rope_theta": 1e6}

    def features(self) -> set[str]:
        return super().features() | {"qk_norm"}

    def rope(self, layer: int) -> Rope:
        """The layers with windows have settings of their own."""
        by_kind = self.rope_parameters or {}
        if self.windows()[layer]:
            own = by_kind.get("sliding_attention")
            settings = {"rope_theta": self.rope_local_base_freq, "rope_parameters": own}
        else:
            own = by_kind.get("full_attention", {}) | (self.settings.get("rope_scaling") or {})
            settings = {"rope_theta": self.settings.get("rope_theta"), "rope_parameters": own}
        # Its max_position_embeddings has the scaling in it already.
        return dataclasses.replace(self.rope_of(settings, self.head_size), max_length=0)
