"""From a checkpoint's config to the specs of its decoder.

Each family declares the fields that it reads, with transformers' defaults. Importing transformers'
own config classes would take longer than all the rest of a worker's start.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ferrule.checks import checked, read_record
from ferrule.config import DType
from ferrule.errors import FerruleError
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.decoder import DecoderSpec
from ferrule.models.families.dense import Dense
from ferrule.models.families.llama import Llama
from ferrule.models.families.mistral import Mistral
from ferrule.models.families.qwen import Qwen2, Qwen3

FAMILIES: dict[str, type[Dense]] = {
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


def decoder_spec(
    checkpoint: Checkpoint, dtype: DType, dtypes: Sequence[torch.dtype]
) -> DecoderSpec:
    """`dtypes` are those that "auto" may pick on this platform."""
    settings = checkpoint.settings
    if dtype == "auto":
        saved = f"torch.{settings.get('dtype') or settings.get('torch_dtype')}"
        chosen = next((each for each in dtypes if str(each) == saved), dtypes[0])
    elif (chosen := getattr(torch, dtype)) not in (torch.float32, *dtypes):
        raise FerruleError(f"this device has no {dtype}: leave dtype at 'auto'")
    try:
        return read_record(_family(settings), settings).spec(chosen, settings)
    except FerruleError as error:
        raise FerruleError(f"cannot use the config.json of {checkpoint.name}: {error}") from None


def _family(settings: dict[str, Any]) -> type[Dense]:
    if (name := str(settings.get("model_type"))) not in FAMILIES:
        raise FerruleError(f"model_type {name!r} is not one of {', '.join(FAMILIES)}")
    heads = checked("architectures", settings.get("architectures"), list[str] | None) or [name]
    generates = heads == [name] or any(head.endswith("ForCausalLM") for head in heads)
    if not generates or settings.get("is_causal") is False:
        raise FerruleError(f"{heads[0]} is not a causal language model, so it cannot generate")
    if settings.get("quantization_config"):
        raise FerruleError("quantization_config is not supported: use an unquantised checkpoint")
    return FAMILIES[name]
