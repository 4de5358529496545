"""LoRA adapters, as requests name them and as they lie on a disk."""

from pathlib import Path

from ferrule import stamps
from ferrule.lora.request import LoRARequest

__all__ = ["ADAPTER_FILES", "LoRARequest", "stamp_of"]

ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors"


def stamp_of(folder: Path) -> str | None:
    return stamps.stamp_of(*(folder / name for name in ADAPTER_FILES))
