"""The rate at which weights reach the device, beside that at which their file can be read.

    python benchmarks/loading.py MODEL

MODEL is a folder with a config. A checkpoint of its shapes is written to a temporary folder.
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from safetensors.torch import save_file

from ferrule.config import EngineConfig
from ferrule.discovery import Plugins
from ferrule.models.checkpoint import Checkpoint
from ferrule.testing.models import random_checkpoint
from ferrule.worker.worker import Worker


def gigabytes_a_second(action, path, is_cached):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        if not is_cached:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    action()
    return path.stat().st_size / (time.perf_counter() - start) / 1e9


def main(folder):
    shutil.copy(Path(sys.argv[1], "config.json"), folder)
    config, platform = EngineConfig(model=folder), Plugins().start()
    path, buffer = Path(folder, "model.safetensors"), bytearray(2**26)

    def worker():
        return Worker(config, Checkpoint(config), platform)

    def read():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    def load():
        fresh = worker()
        fresh.model.load(config, fresh.checkpoint, fresh.chooser)
        platform.module.synchronize(platform.device)

    save_file(random_checkpoint(worker().model), path)
    for where, is_cached in ("the page cache", True), ("the disk", False):
        loaded, plain = (gigabytes_a_second(each, path, is_cached) for each in (load, read))
        print(f"From {where}: loaded at {loaded:.1f} GB/s, and read at {plain:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
