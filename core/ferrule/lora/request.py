"""How a request names a LoRA adapter."""

import os
from dataclasses import dataclass

from ferrule.checks import Positive, checked
from ferrule.errors import FerruleError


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
