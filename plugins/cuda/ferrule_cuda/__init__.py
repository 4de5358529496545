"""ferrule on NVIDIA GPUs, Ampere and later."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ferrule.hooks import Probe, hookimpl

if TYPE_CHECKING:
    from ferrule.backend import Platform

ROOT = Path("/")


@hookimpl
def ferrule_probe() -> Probe:
    devices, reason = _find_devices()
    return Probe(name="cuda", api_version=(1, 0), devices=devices, reason=reason)


@hookimpl
def ferrule_platform(rank: int) -> Platform:
    from ferrule_cuda.device import start

    return start(rank)


def _find_devices() -> tuple[list[str], str]:
    """From the driver's files, since asking the driver itself would start it."""
    count = len(list(ROOT.glob("dev/nvidia[0-9]*")))
    under_wsl = (ROOT / "dev/dxg").exists() and (ROOT / "usr/lib/wsl/lib/libcuda.so.1").exists()
    if not count and not under_wsl:
        return [], "there is no /dev/nvidia0 or the like"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [str(index) for index in range(count or 1)], ""
    # CUDA takes indices and UUIDs, up to the first entry that is neither.
    entries = (entry.strip() for entry in visible.split(","))
    valid = itertools.takewhile(lambda e: e.isdigit() or e.startswith(("GPU-", "MIG-")), entries)
    return list(valid), f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU"
