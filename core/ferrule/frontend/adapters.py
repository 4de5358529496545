"""From a `LoRARequest` to the files that it means, as they now are."""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.lora import ADAPTER_FILES, LoRARequest, stamp_of
from ferrule.protocol import Adapter


class Found(NamedTuple):
    request: LoRARequest
    adapter: Adapter


class AdapterFinder:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._found: dict[str, Adapter] = {}

    def find(self, request: LoRARequest) -> Found:
        """A folder that has gone is taken to be as it last was, which the engine may know."""
        if not isinstance(request, LoRARequest):
            kind = type(request).__name__
            raise FerruleError(f"expected ferrule.LoRARequest, not {kind}", "lora_request")
        if not self._config.enable_lora:
            raise FerruleError("an adapter needs enable_lora=True", "lora_request")
        path, known = request.path, self._found.get(request.path)
        folder = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
        if not (os.path.isdir(folder) or path.startswith(("/", ".", "~"))):  # noqa: PTH112
            folder = Path(known.folder) if known else self._download(path)
        stamp = stamp_of(folder)
        if known and not (stamp or request.load_inplace or folder.exists()):
            stamp = known.stamp
        if stamp is None:
            raise FerruleError(
                f"the adapter {path!r} must be a folder with {' and '.join(ADAPTER_FILES)}",
                "lora_path",
            )
        version = (known.version if known else 0) + request.load_inplace
        self._found[path] = Adapter(str(folder), stamp, version)
        return Found(request, Adapter(str(folder), stamp, version))

    def _download(self, repository: str) -> Path:
        from ferrule.models.hub import download  # slow to import

        config = msgspec.structs.replace(self._config, model=repository, revision=None)
        return download(config, list(ADAPTER_FILES), None)
