"""Finds adapters by name in one folder, and never outside it."""

import asyncio
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from ferrule.errors import FerruleError
from ferrule.lora import ADAPTER_FILES, LoRARequest

logger = logging.getLogger(__name__)


class FolderResolver:
    def __init__(self, folder: str, served_names: Sequence[str]) -> None:
        self._root, self._served_names = Path(folder).expanduser(), served_names
        if not self._root.is_dir():
            raise FerruleError(f"lora_resolver_cache_dir={folder!r} is not a folder")

    async def resolve_lora(self, base_model_name: str, lora_name: str) -> LoRARequest | None:
        return await asyncio.to_thread(self._resolve, base_model_name, lora_name)

    def _resolve(self, model: str, name: str) -> LoRARequest | None:
        if not (folder := self._folder(name)):
            return None
        if (base := _base_of(folder)) and base not in (model, *self._served_names):
            logger.warning("The adapter %r is passed over, as its base model is %r.", name, base)
            return None
        return LoRARequest(name, 1, folder)

    def _folder(self, name: str) -> Path | None:
        """Links are followed, but only to what is inside."""
        if {"", ".", ".."}.intersection(name.split("/")):
            return None
        try:
            root, folder = _real(self._root), _real(self._root / name)
            files = [_real(folder / file) for file in ADAPTER_FILES]
        except (OSError, ValueError):
            return None
        is_inside = all(path.is_relative_to(root) for path in (folder, *files))
        return folder if is_inside and all(file.is_file() for file in files) else None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path, strict=True))


def _base_of(folder: Path) -> object:
    """What is wrong with a config that cannot be read is for the engine to say."""
    try:
        return json.loads((folder / ADAPTER_FILES[0]).read_bytes())["base_model_name_or_path"]
    except (LookupError, OSError, RecursionError, TypeError, ValueError):
        return None
