"""Llama 2 and 3, and the models that share their layout, such as SmolLM2."""

from typing import Any

import torch

from ferrule.models.decoder import DecoderSpec
from ferrule.models.families.dense import dense


def llama(config: Any, dtype: torch.dtype) -> DecoderSpec:
    bias = config.attention_bias
    return dense(config, dtype, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)
