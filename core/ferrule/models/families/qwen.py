"""Qwen2, Qwen2.5 and Qwen3."""

from typing import Any

import torch

from ferrule.models.decoder import DecoderSpec
from ferrule.models.families.dense import dense, windows_by_layer


def qwen2(config: Any, dtype: torch.dtype) -> DecoderSpec:
    return dense(config, dtype, windows=windows_by_layer(config), qkv_bias=True)


def qwen3(config: Any, dtype: torch.dtype) -> DecoderSpec:
    bias, windows = config.attention_bias, windows_by_layer(config)
    return dense(config, dtype, windows=windows, qk_norm=True, qkv_bias=bias, out_bias=bias)
