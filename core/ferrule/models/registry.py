"""From a checkpoint to its model: a family's decoder, or else transformers' own classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ferrule.checks import checked, read_declared
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.models import formats
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.families import FAMILIES, Dense
from ferrule.models.model import Model
from ferrule.models.offload import spread
from ferrule.models.quantisation import scheme_of

# Checkpoints with a vision tower, of which the text model runs.
WRAPPERS = {"gemma3": "gemma3_text", "llama4": "llama4_text"}
_HEADS = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"


def open_model(
    config: EngineConfig,
    checkpoint: Checkpoint,
    dtypes: Sequence[torch.dtype],
    added: Mapping[str, type[Dense]],
) -> Model:
    """With no weights yet. `dtypes` are the platform's, and `added` the families of plugins."""
    dtype = _dtype(config, checkpoint.settings, dtypes)
    try:
        name, settings = _text_model(checkpoint.settings)
        family = {**FAMILIES, **added}.get(name)
        if family and config.model_impl != "transformers":
            decoder = read_declared(family, settings, dtype=dtype).decoder()
            formats.plan(decoder.operations(), config, scheme_of(checkpoint))
            if config.enable_lora:
                decoder.adapt(config.max_loras, config.max_lora_rank)
            if config.cpu_offload_gb:
                decoder.offloaded = spread(decoder.operations(), config.cpu_offload_gb * 2**30)
            return decoder
        if config.model_impl in ("ferrule", "vllm"):
            raise FerruleError(
                f"no family has model_type {name!r}, so only transformers' modules can run it"
            )
        from ferrule.models.foreign import Foreign  # transformers is slow to import

        return Foreign(config, checkpoint, dtype)
    except FerruleError as error:
        raise FerruleError(f"cannot use the config.json of {checkpoint.name}: {error}") from None


def _dtype(
    config: EngineConfig, settings: dict[str, Any], dtypes: Sequence[torch.dtype]
) -> torch.dtype:
    if config.dtype == "auto":
        saved = f"torch.{settings.get('dtype') or settings.get('torch_dtype')}"
        return next((each for each in dtypes if str(each) == saved), dtypes[0])
    if (chosen := getattr(torch, config.dtype)) not in (torch.float32, *dtypes):
        raise FerruleError(f"this device has no {config.dtype}: leave dtype at 'auto'")
    return chosen


def _text_model(settings: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    name = str(settings.get("model_type"))
    heads = checked("architectures", settings.get("architectures"), list[str] | None) or [name]
    generates = heads == [name] or any(head.endswith(_HEADS) for head in heads)
    if not generates or settings.get("is_causal") is False or settings.get("is_encoder_decoder"):
        raise FerruleError(f"{heads[0]} is not a causal language model, so it cannot generate")
    if name in WRAPPERS:
        return WRAPPERS[name], checked("text_config", settings.get("text_config"), dict[str, Any])
    return name, settings
