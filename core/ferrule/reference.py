"""The `reference` platform: plain torch on the CPU, registered like any other plugin."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ferrule.hooks import API_VERSION, Probe, hookimpl

if TYPE_CHECKING:
    from ferrule.backend import Platform


@hookimpl
def ferrule_probe() -> Probe:
    return Probe(name="reference", api_version=API_VERSION, priority=0, devices=["cpu"])


@hookimpl
def ferrule_platform() -> Platform:
    from ferrule.backend import Platform

    platform = Platform("reference", "cpu")
    platform.max_cache_bytes = 4 * 2**30  # the host's memory has other users
    return platform
