"""The pre-norm decoder with SwiGLU and grouped queries that the Llama-like families vary."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import torch

from ferrule.backend import AttentionSpec, EmbeddingSpec, LinearSpec, NormSpec
from ferrule.checks import Positive
from ferrule.errors import FerruleError
from ferrule.models.decoder import DecoderSpec, LayerSpec, Sources
from ferrule.models.rope import Rope

_LAYER = "model.layers.{layer}."
LayerTypes = list[Literal["full_attention", "sliding_attention"]] | None


def _projection(*modules: str, norm: str = "") -> Sources:
    return {
        "weight": tuple(f"{_LAYER}{module}.weight" for module in modules),
        "bias": tuple(f"{_LAYER}{module}.bias" for module in modules),
        "norm_weight": (f"{_LAYER}{norm}.weight",),
    }


SOURCES: dict[str, Sources] = {
    "embedding": {"weight": ("model.embed_tokens.weight",)},
    "qkv": _projection(*(f"self_attn.{x}_proj" for x in "qkv"), norm="input_layernorm"),
    "attention": {f"{x}_norm": (f"{_LAYER}self_attn.{x}_norm.weight",) for x in "qk"},
    "out": _projection("self_attn.o_proj"),
    "gate_up": _projection("mlp.gate_proj", "mlp.up_proj", norm="post_attention_layernorm"),
    "down": _projection("mlp.down_proj"),
    "norm": {"weight": ("model.norm.weight",)},
    "head": {"weight": ("lm_head.weight",)},
}


class Dense(msgspec.Struct, kw_only=True):
    """The fields of config.json that these families share."""

    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    num_attention_heads: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    max_position_embeddings: Positive = 32768
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False

    def features(self) -> set[str]:
        """Any of qk_norm, qkv_bias, out_bias and mlp_bias."""
        return set()

    def windows(self) -> Sequence[int | None]:
        return [None] * self.num_hidden_layers

    def spec(self, dtype: torch.dtype, settings: dict[str, Any]) -> DecoderSpec:
        width, inner, heads = self.hidden_size, self.intermediate_size, self.num_attention_heads
        kv_heads, size = self.num_key_value_heads or heads, self.head_dim or width // heads
        has, windows = self.features(), self.windows()
        if heads % kv_heads:
            raise FerruleError("num_attention_heads must be a multiple of num_key_value_heads")
        if size % 2 or not size:
            raise FerruleError(f"head_dim is {size}, but RoPE needs an even number")
        if len(windows) != self.num_hidden_layers:
            raise FerruleError("layer_types must have num_hidden_layers entries")

        def norm(width: int) -> NormSpec:
            return NormSpec(dtype=dtype, width=width, eps=self.rms_norm_eps)

        def linear(inputs: int, outputs: int, bias: str = "", **more: Any) -> LinearSpec:
            more["bias"] = bias in has
            return LinearSpec(dtype=dtype, in_features=inputs, out_features=outputs, **more)

        def layer(window: int | None) -> LayerSpec:
            return LayerSpec(
                qkv=linear(width, (heads + 2 * kv_heads) * size, "qkv_bias", norm=norm(width)),
                attention=AttentionSpec(
                    dtype=dtype,
                    heads=heads,
                    kv_heads=kv_heads,
                    head_size=size,
                    scale=size**-0.5,
                    qk_norm=norm(size) if "qk_norm" in has else None,
                    window=window,
                ),
                out=linear(heads * size, width, "out_bias", residual=True),
                gate_up=linear(width, inner, "mlp_bias", norm=norm(width), swiglu=True),
                down=linear(inner, width, "mlp_bias", residual=True),
            )

        return DecoderSpec(
            embedding=EmbeddingSpec(dtype=dtype, vocab_size=self.vocab_size, width=width),
            layers=tuple(map(layer, windows)),
            norm=norm(width),
            head=linear(width, self.vocab_size),
            tied=self.tie_word_embeddings,
            rope=Rope.from_config(settings, size, self.max_position_embeddings),
            sources=SOURCES,
        )


def windows_of(layer_types: LayerTypes, window: int | None) -> list[int | None]:
    return [window if kind == "sliding_attention" else None for kind in layer_types or ()]
