"""Mistral and Ministral."""

from typing import Any

import torch

from ferrule.models.decoder import DecoderSpec
from ferrule.models.families.dense import dense, windows_by_layer


def mistral(config: Any, dtype: torch.dtype) -> DecoderSpec:
    return dense(config, dtype, windows=windows_by_layer(config))
