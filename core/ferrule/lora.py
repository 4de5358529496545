"""How a request names a LoRA adapter."""

import os
from dataclasses import dataclass
from pathlib import Path

from ferrule.checks import Positive, checked
from ferrule.errors import FerruleError

ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class LoRARequest:
    """The files decide which adapter this is. Its name and number are only the caller's labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    """A folder as PEFT saves it, or a Hugging Face repository."""
    base_model_name: str | None = None
    load_inplace: bool = False
    """Read the files again, even if their times and sizes are as they were."""

    def __post_init__(self) -> None:
        checked("lora_name", self.lora_name, str)
        checked("lora_int_id", self.lora_int_id, Positive)
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            raise FerruleError("lora_path must be a folder or a repository", "lora_path")

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)


def stamp_of(folder: Path) -> str | None:
    """Changes when an adapter's files do. None if one of them is missing."""
    try:
        stats = [(folder / name).stat() for name in ADAPTER_FILES]
    except (OSError, ValueError):
        return None
    return str([(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats])
