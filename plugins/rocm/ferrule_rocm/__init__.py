"""ferrule on AMD GPUs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ferrule.hooks import Probe, hookimpl
from ferrule_rocm.detection import find_devices, torch_is_for_rocm

if TYPE_CHECKING:
    from ferrule.backend import Platform


@hookimpl
def ferrule_probe() -> Probe:
    devices, reason = find_devices()
    # A torch drives one vendor's GPUs, so it settles a machine that also has NVIDIA's (100).
    priority = 110 if torch_is_for_rocm() else 90
    return Probe(name="rocm", api_version=(1, 0), priority=priority, devices=devices, reason=reason)


@hookimpl
def ferrule_platform(rank: int) -> Platform:
    from ferrule_rocm.device import start

    return start(rank)
