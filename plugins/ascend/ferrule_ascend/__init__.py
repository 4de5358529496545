"""ferrule on Ascend NPUs: Atlas A2, Atlas A3 and 310P."""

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
    return Probe(name="ascend", api_version=(1, 0), devices=devices, reason=reason)


@hookimpl
def ferrule_platform(rank: int) -> Platform:
    from ferrule_ascend.installation import require_cann, require_matching_torch

    require_matching_torch()
    require_cann()

    from ferrule_ascend.platform import start

    return start(rank)


def _find_devices() -> tuple[list[str], str]:
    """From the driver's files. The runtime counts those from zero, whatever their own numbers."""
    count = len(list(ROOT.glob("dev/davinci[0-9]*")))
    if not count:
        return [], "there is no /dev/davinci0 or the like"
    present = [str(index) for index in range(count)]
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if visible is None:
        return present, ""
    valid = itertools.takewhile(present.__contains__, visible.split(","))
    return list(valid), f"ASCEND_RT_VISIBLE_DEVICES={visible!r} hides every NPU"
