"""A checkpoint's folder, local or fetched from the Hub, and the settings in it."""

import copy
import json
from functools import cached_property
from pathlib import Path
from typing import Any

from ferrule.checks import checked
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe
from ferrule.stamps import stamp_of

_SETTINGS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
# Quantisers that do not write to config.json, and the names that they give their files.
_QUANTISERS = "quantize_config.json", "quant_config.json"
_MODELSLIM = "quant_model_description*.json"
_MODELSLIM_WEIGHTS = "quant_model_weight*"
_OUTER = {"model_type", "architectures", "text_config", "vision_config", "audio_config"}


class Checkpoint:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.name, self.is_overridden = config.model, bool(config.hf_overrides)
        self._local = Path(self.name).expanduser().is_dir()
        if self._local:
            self.folder = Path(self.name).expanduser().absolute()
        elif Path(self.name).is_file() or self.name.startswith(("/", ".", "~")):
            raise FerruleError(
                f"{self.name} is not a folder: give the folder that holds config.json and the "
                "safetensors files, or a Hugging Face repository"
            )
        else:
            self.folder = self._download(_SETTINGS + ["*.py"] * config.trust_remote_code)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """config.json, with the user's overrides."""
        return _overridden(
            self._read("config.json"), copy.deepcopy(self._config.hf_overrides or {})
        )

    @cached_property
    def generation(self) -> dict[str, Any]:
        """generation_config.json, which is optional."""
        name = "generation_config.json"
        return self._read(name) if (self.folder / name).exists() else {}

    @cached_property
    def quantisation(self) -> dict[str, Any]:
        """Its quantization_config, wherever that is kept. Empty if it has none."""
        for path in self.folder.glob(_MODELSLIM):
            return self._read(path.name) | {"quant_method": "modelslim"}
        found: dict[str, Any] = {}
        for name in (name for name in _QUANTISERS if (self.folder / name).exists()):
            found = self._read(name)
            found.setdefault("quant_method", "awq" if "zero_point" in found else "gptq")
        for holder in self.settings.get("text_config"), self.settings:
            for name in "compression_config", "quantization_config":
                if isinstance(holder, dict) and holder.get(name):
                    found |= checked(name, holder[name], dict[str, Any])
        return found

    @cached_property
    def weight_files(self) -> dict[Path, set[str] | None]:
        """Each file, with the tensors that the index assigns to it if there is one."""
        name = self._weights_name()
        if not (path := self.folder / f"{name}.index.json").exists():
            files: dict[str, set[str] | None] = {name: None}
        else:
            index = self._read(path.name).get("weight_map")
            if not isinstance(index, dict) or not all(isinstance(f, str) for f in index.values()):
                raise FerruleError(f"{path} has no valid weight_map: fetch it again")
            files = {file: {t for t in index if index[t] == file} for file in set(index.values())}
        if not (self._local or all((self.folder / file).is_file() for file in files)):
            self._download(list(files), revision=self.folder.name)  # the commit of the settings
        if missing := sorted(file for file in files if not (self.folder / file).is_file()):
            raise FerruleError(
                f"{self.name} lacks {', '.join(missing)}: fetch the checkpoint again or, if it is "
                "in another format, save it as safetensors"
            )
        paths = {self.folder / file: tensors for file, tensors in sorted(files.items())}
        self._stamps = {path: stamp_of(path) for path in paths}
        return paths

    @property
    def has_changed(self) -> bool:
        """Whether any of its weights' files is no longer as it was when they were first listed."""
        return any(stamp_of(path) != self._stamps[path] for path in self.weight_files)

    def as_it_is_now(self) -> "Checkpoint":
        again = copy.copy(self)
        for name in "settings", "generation", "quantisation", "weight_files":
            vars(again).pop(name, None)
        return again

    def _weights_name(self) -> str:
        """Of the one file, or of the index without its ending."""
        if self.quantisation.get("quant_method") == "modelslim":
            if not self._local:
                self._download([_MODELSLIM_WEIGHTS], revision=self.folder.name)
            for ending in ".safetensors.index.json", ".safetensors":
                for path in self.folder.glob(_MODELSLIM_WEIGHTS + ending):
                    return path.name.removesuffix(".index.json")
        own = Path(f"{self.quantisation.get('model_file_base_name')}.safetensors").name
        return own if (self.folder / own).exists() else "model.safetensors"

    def _read(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise FerruleError(
                f"{self.name} has no {name}: give a checkpoint in Hugging Face's format"
            ) from None
        except (OSError, ValueError, RecursionError) as error:
            raise FerruleError(
                f"{path} cannot be read ({describe(error)}): mend it or fetch it again"
            ) from None
        if not isinstance(content, dict):
            raise FerruleError(f"{path} does not hold a JSON object: mend it or fetch it again")
        return content

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        from ferrule.models.hub import download  # slow to import, and a folder needs none of it

        return download(self._config, patterns, revision)


def _overridden(saved: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Beside a vision tower, the text model takes the overrides too, and its own over those."""
    settings, text, own = (
        saved | overrides,
        saved.get("text_config"),
        overrides.get("text_config", {}),
    )
    if isinstance(text, dict) and isinstance(own, dict):
        common = {name: value for name, value in overrides.items() if name not in _OUTER}
        settings["text_config"] = _overridden(text, common | own)
    if isinstance(rope := saved.get("rope_parameters"), dict):
        if isinstance(by_kind := rope.get("full_attention"), dict):
            rope = by_kind
        # New RoPE settings replace the old ones whole, and would take these away with them.
        for name in rope.keys() & {"rope_theta", "partial_rotary_factor"}:
            settings[name] = rope[name] = overrides.get(name, rope[name])
    return settings
