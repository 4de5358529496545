"""Downloads from the Hugging Face Hub."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub
from huggingface_hub.utils.tqdm import tqdm as hub_tqdm

from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe


class _SlowDownloadsOnly(hub_tqdm):
    """Shows no bar for files that are in the cache already."""

    monitor_interval = 0

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1})  # type: ignore[no-untyped-call]


def download(config: EngineConfig, patterns: list[str], revision: str | None) -> Path:
    """The folder of the model's snapshot, with the top-level files that match."""
    try:
        folder = huggingface_hub.snapshot_download(
            config.model,
            revision=revision or config.revision,
            cache_dir=config.download_dir,
            token=config.hf_token,
            allow_patterns=patterns,
            ignore_patterns="*/*",
            tqdm_class=_SlowDownloadsOnly,
        )
    except hub.GatedRepoError:
        cause = "it is gated. Accept its terms on huggingface.co, then run `hf auth login`"
    except hub.RevisionNotFoundError:
        cause = f"it has no revision {config.revision!r}. Check the revision"
    except (hub.RepositoryNotFoundError, hub.HFValidationError):
        cause = "there is no such folder or repository. Check the name, or run `hf auth login`"
    except Exception as error:
        cause = f"{describe(error)} Check the name and the network, or give a local folder"
    else:
        return Path(folder)
    raise FerruleError(f"cannot fetch {config.model!r}: {cause}")
