"""Starts a GPU, and gives it the platform that suits its architecture."""

import os
from typing import Any

import torch

from ferrule.backend import Platform
from ferrule_rocm import detection


def start(rank: int) -> Platform:
    if torch.version.hip is None:
        raise RuntimeError(f"torch {torch.__version__} is not built for ROCm; install one that is")
    if not os.access(detection.ROOT / "dev/kfd", os.R_OK | os.W_OK):
        raise RuntimeError("this user may not open /dev/kfd; join the groups render and video")
    torch.cuda.init()
    torch.cuda.set_device(rank)
    device = torch.device("cuda", rank)
    card: Any = torch.cuda.get_device_properties(rank)
    # As in "gfx942:sramecc+:xnack-". The compute capability would mislead: gfx90a has an H100's.
    architecture = card.gcnArchName.partition(":")[0]

    from ferrule_rocm.instinct import LDS_BYTES, Instinct, load_native, target_of

    if architecture not in LDS_BYTES:
        platform = Platform("rocm", device)
        platform.pin_memory, platform.collective_backend = True, "nccl"
        platform.notes = [
            f"There are kernels for {', '.join(LDS_BYTES)}. The {card.name} is {architecture}, "
            "so it runs plain torch without graphs, which is slow."
        ]
        return platform
    native, note = load_native()
    platform = Instinct("rocm", device, target_of(architecture, card.multi_processor_count), native)
    platform.notes = [note]
    return platform
