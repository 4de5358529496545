"""Has transformers build a checkpoint's model: first in outline, and then with its weights."""

import copy
import threading
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ferrule.backend import Platform
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.model import Sizes
from ferrule.models.stores import Files

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
# While it builds a model, transformers changes torch's default dtype and its own classes.
_BUILDING = threading.Lock()


class Loader:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._checkpoint, self._dtype, self._is_dummy = (
            checkpoint,
            dtype,
            config.load_format == "dummy",
        )
        self._trust = {"trust_remote_code": config.trust_remote_code}
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        self._options = {"dtype": dtype, **eager, **self._trust}

    def outline(self) -> tuple[Sizes, int]:
        """The model's sizes, and the bytes of its weights."""
        try:
            with _BUILDING, torch.device("meta"):
                config = self._config()
                model = _auto_class(config).from_config(config, **self._options)
        except Exception as error:
            name, cause = self._checkpoint.settings.get("model_type"), _briefly(error)
            raise FerruleError(
                f"model_type {name!r} has no family, and transformers cannot build it ({cause})"
            ) from None
        return _sizes(model, self._dtype), sum(weight.nbytes for weight in model.parameters())

    def load(self) -> Any:
        with _BUILDING:
            config = self._config()
            if self._is_dummy:
                return _auto_class(config).from_config(config, **self._options)
            return self._read(config)

    def _config(self) -> Any:
        saved = AutoConfig.from_pretrained(self._checkpoint.folder, **self._trust)
        if not self._checkpoint.is_overridden:
            return saved
        settings = copy.deepcopy(self._checkpoint.settings)
        return type(saved).from_dict(settings | {"_name_or_path": saved.name_or_path})

    def _read(self, config: Any) -> Any:
        name, folder = self._checkpoint.name, self._checkpoint.folder
        files = Files(self._checkpoint, Platform("host", "cpu"))
        for matrix in (x for x in files.saved_as if x.endswith((".weight", "_proj"))):
            files.tensor(matrix)  # transformers would take codes for weights
        reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        try:
            model, report = _auto_class(config).from_pretrained(
                folder, config=config, use_safetensors=True, **reporting, **self._options
            )
        except Exception as error:
            raise FerruleError(f"cannot load {name}: {_briefly(error)}") from error
        if missing := report["missing_keys"]:
            raise FerruleError(
                f"{name} has no tensor {min(missing)}, which its config.json calls for: fetch the "
                "checkpoint again, or mend the config"
            )
        if mismatched := report["mismatched_keys"]:
            tensor, found, wanted = min(mismatched)
            raise FerruleError(
                f"{tensor} in {name} is {tuple(found)}, but config.json calls for {tuple(wanted)}: "
                "use the config that these weights had"
            )
        return model


def _auto_class(config: Any) -> Any:
    kind = type(config)
    only_with_images = (
        kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return AutoModelForImageTextToText if only_with_images else AutoModelForCausalLM


def _briefly(error: Exception) -> str:
    """It would list every class that it has."""
    return describe(error).partition("Model type should be one of")[0].strip()


def _sizes(outline: Any, dtype: torch.dtype) -> Sizes:
    config = outline.config.get_text_config()
    if unknown := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise FerruleError(f"layer_types has {min(unknown)!r}, which needs a family of its own")
    if not (length := getattr(config, "max_position_embeddings", None)):
        raise FerruleError("it has no max_position_embeddings, so it needs a family of its own")
    rope = getattr(config, "rope_parameters", None) or {}
    trained = rope.get("original_max_position_embeddings", length)
    if rope.get("rope_type") == "longrope":  # beyond it, one request would change the others
        length = min(length, trained)
    elif rope.get("rope_type") in ("linear", "yarn"):
        length = max(length, int(trained * (rope.get("factor") or 1)))
    vocab_size, width = outline.get_output_embeddings().weight.shape
    return Sizes(dtype, vocab_size, width, config.num_hidden_layers, length, length)
