"""The pre-norm decoder with SwiGLU and grouped queries that the Llama-like families vary."""

from collections.abc import Sequence
from typing import Any

import torch

from ferrule.backend import AttentionSpec, EmbeddingSpec, LinearSpec, NormSpec
from ferrule.checks import Positive, checked
from ferrule.errors import FerruleError
from ferrule.models.decoder import DecoderSpec, LayerSpec, Sources
from ferrule.models.rope import Rope

_LAYER = "model.layers.{layer}."
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)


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


def dense(
    config: Any,
    dtype: torch.dtype,
    *,
    windows: Sequence[int | None] = (),
    qk_norm: bool = False,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
) -> DecoderSpec:
    _check(config)
    width, inner, vocab_size = config.hidden_size, config.intermediate_size, config.vocab_size
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim

    def norm(width: int) -> NormSpec:
        return NormSpec(dtype=dtype, width=width, eps=config.rms_norm_eps)

    def linear(inputs: int, outputs: int, **features: Any) -> LinearSpec:
        return LinearSpec(dtype=dtype, in_features=inputs, out_features=outputs, **features)

    def layer(window: int | None) -> LayerSpec:
        return LayerSpec(
            qkv=linear(width, (heads + 2 * kv_heads) * size, norm=norm(width), bias=qkv_bias),
            attention=AttentionSpec(
                dtype=dtype,
                heads=heads,
                kv_heads=kv_heads,
                head_size=size,
                scale=size**-0.5,
                qk_norm=norm(size) if qk_norm else None,
                window=window,
            ),
            out=linear(heads * size, width, bias=out_bias, residual=True),
            gate_up=linear(width, inner, norm=norm(width), bias=mlp_bias, swiglu=True),
            down=linear(inner, width, bias=mlp_bias, residual=True),
        )

    return DecoderSpec(
        embedding=EmbeddingSpec(dtype=dtype, vocab_size=vocab_size, width=width),
        layers=tuple(map(layer, windows or [None] * config.num_hidden_layers)),
        norm=norm(width),
        head=linear(width, vocab_size),
        tied=config.tie_word_embeddings,
        rope=Rope.from_config(config),
        sources=SOURCES,
    )


def windows_by_layer(config: Any) -> list[int | None]:
    """Follows `layer_types`. Without it, every layer has the config's window."""
    window = checked("sliding_window", config.sliding_window, Positive | None)
    windows = {"full_attention": None, "sliding_attention": window}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - set(windows):
        raise FerruleError(f"layer_types has {unknown.pop()!r}, which is not supported")
    return [windows[kind] for kind in kinds]


def _check(config: Any) -> None:
    for name in _SIZES:
        checked(name, getattr(config, name), Positive)
    if config.hidden_act not in ("silu", "swish"):
        raise FerruleError(f"hidden_act {config.hidden_act!r} is not supported, only 'silu'")
    if config.num_attention_heads % config.num_key_value_heads:
        raise FerruleError("num_attention_heads must be a multiple of num_key_value_heads")
