"""From a checkpoint's config to the specs of its decoder."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import AutoConfig

from ferrule.config import DType
from ferrule.errors import FerruleError, describe
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.decoder import DecoderSpec
from ferrule.models.families.llama import llama
from ferrule.models.families.mistral import mistral
from ferrule.models.families.qwen import qwen2, qwen3

FAMILIES: dict[str, Callable[[Any, torch.dtype], DecoderSpec]] = {
    "llama": llama,
    "ministral": mistral,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
}


def decoder_spec(
    checkpoint: Checkpoint, dtype: DType, dtypes: Sequence[torch.dtype]
) -> DecoderSpec:
    """`dtypes` are those that "auto" may pick on this platform."""
    asked = None if dtype == "auto" else getattr(torch, dtype)
    if asked not in (None, torch.float32, *dtypes):
        raise FerruleError(f"this device has no {dtype}: leave dtype at 'auto'")
    try:
        config = _model_config(copy.deepcopy(checkpoint.settings))
        auto = config.dtype if config.dtype in dtypes else dtypes[0]
        family = FAMILIES[config.model_type]
        return family(config, asked or auto)
    except Exception as error:
        raise FerruleError(
            f"cannot use the config.json of {checkpoint.name}: {describe(error)}"
        ) from error


def _model_config(settings: dict[str, Any]) -> Any:
    if (family := settings.get("model_type")) not in FAMILIES:
        raise FerruleError(f"model_type {family!r} is not one of {', '.join(FAMILIES)}")
    heads = settings.get("architectures") or ["ForCausalLM"]
    if (
        not any(name.endswith("ForCausalLM") for name in heads)
        or settings.get("is_causal") is False
    ):
        raise FerruleError(f"{heads[0]} is not a causal language model, so it cannot generate")
    if settings.get("quantization_config"):
        raise FerruleError("quantization_config is not supported: use an unquantised checkpoint")
    if settings.get("head_dim", 0) is None:
        settings["head_dim"] = settings["hidden_size"] // settings["num_attention_heads"]
    config = AutoConfig.for_model(**settings)
    if getattr(config, "head_dim", None) is None:
        config.head_dim = config.hidden_size // config.num_attention_heads
    return config
