"""How recurrent layers are cut into programs. These rules are reasoned, and not tuned."""

from typing import NamedTuple

import torch

from ferrule.backend import RecurrentSpec
from ferrule_gpu.launcher import MAX_COUNTERS, Target


class AdvanceTile(NamedTuple):
    values: int
    """Of one head, that a program takes."""
    warps: int


class ChunkTile(NamedTuple):
    operands: torch.dtype
    tokens: int
    values: int
    """Of one head, that a program of the scan takes."""
    warps: int
    stages: int
    row_warps: int


def advance(target: Target, spec: RecurrentSpec, requests: int) -> AdvanceTile:
    """Several programs fit on a processor, so that some load while others compute.

    With too few heads for that, they are cut until one request nearly fills the device.
    """
    values, words_a_warp = min(spec.value_size, 64), 2048
    if spec.norm and requests * spec.heads > MAX_COUNTERS:  # parts could not meet for their norm
        values = spec.value_size
    elif requests * spec.heads < target.processors:
        words_a_warp //= 2
        while values > 16 and spec.heads * spec.value_size < 0.9 * target.processors * values:
            values //= 2
    return AdvanceTile(values, max(1, values * spec.key_size // words_a_warp))


def chunks(target: Target, spec: RecurrentSpec) -> ChunkTile:
    """Long chunks need Hopper's products, which read their right operand from shared memory.

    These have 64 rows, and a stage of the scan then takes 48 KiB.
    """
    operands, values = _operands(spec), min(spec.value_size, 64)
    if target.tensor_copies and target.shared_bytes > 160 * 2**10 and operands.itemsize == 2:
        return ChunkTile(operands, 64, values, warps=4, stages=3, row_warps=8)
    stages = 1 if target.max_stages < 3 else 3 if operands.itemsize == 2 else 2
    return ChunkTile(operands, 32, values, warps=4, stages=stages, row_warps=4)


def _operands(spec: RecurrentSpec) -> torch.dtype:
    """A dozen roundings to float16 lose more than a float16 model may."""
    if spec.dtype == torch.float16:
        return torch.float32
    # Only the delta rule has unit keys, which keep its matrices near the size of its values.
    return torch.float16 if spec.delta else torch.bfloat16
