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

import torch
from safetensors.torch import save_file

from ferrule.config import EngineConfig
from ferrule.discovery import Plugins
from ferrule.models import weights
from ferrule.models.checkpoint import Checkpoint
from ferrule.worker.worker import Worker


def write_checkpoint(model, path):
    tensors = {}
    for operation, layer, kernel in model.operations():
        for role, shape in kernel.spec.weight_shapes.items():
            names = model.spec.sources[operation][role]
            parts = torch.ones(shape, dtype=kernel.spec.dtype).tensor_split(len(names))
            tensors |= {n.format(layer=layer): p.clone() for n, p in zip(names, parts, strict=True)}
    if model.spec.tied:
        del tensors["lm_head.weight"]
    save_file(tensors, path)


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

    def model():
        return Worker(config, Checkpoint(config), platform).model

    def read():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    def load():
        files = weights.Files(Checkpoint(config), platform.pin_memory)
        weights.load_weights(model(), files, platform.device)
        platform.module.synchronize(platform.device)

    write_checkpoint(model(), path)
    for where, is_cached in ("the page cache", True), ("the disk", False):
        loaded, plain = (gigabytes_a_second(each, path, is_cached) for each in (load, read))
        print(f"From {where}: loaded at {loaded:.1f} GB/s, and read at {plain:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
