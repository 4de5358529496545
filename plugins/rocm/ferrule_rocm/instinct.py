"""What sets AMD Instinct cards apart from the other GPUs that ferrule-gpu serves."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

import ferrule_gpu
from ferrule.backend import Graph, GraphBackend, Step
from ferrule_gpu import GpuPlatform, Target
from ferrule_gpu.graphs import StreamGraphs
from ferrule_rocm import detection

Result = TypeVar("Result")

LDS_BYTES = {"gfx90a": 64 * 2**10, "gfx942": 64 * 2**10, "gfx950": 160 * 2**10}
_FP8 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}


def target_of(architecture: str, compute_units: int) -> Target:
    """The stages and the instruction's size are those that AMD advises, and are not measured."""
    return Target(
        processors=compute_units,
        shared_bytes=LDS_BYTES[architecture],
        warp_size=64,
        matrix_side=16,
        max_stages=2,
        launch_options=(("matrix_instr_nonkdim", 16),),
        fp8=_FP8.get(architecture),
    )


class Instinct(GpuPlatform):
    """Under ROCm, torch's "cuda" is HIP and its "nccl" is RCCL."""

    # The smallest of these cards has 64 GB.
    max_num_seqs = 512
    max_num_batched_tokens = 8192

    def graph_backend(self) -> GraphBackend:
        return HipGraphs(self.device)


class HipGraphs(StreamGraphs):
    def capture(self, run: Callable[[Step], Result], step: Step) -> Graph[Result]:
        run(step)  # hipBLASLt loads and allocates when it meets a shape, which a capture forbids
        return super().capture(run, step)


def load_native() -> tuple[Any, str]:
    """Refuses a module that brought its own HIP runtime, which would not know torch's streams."""
    native, note = ferrule_gpu.load_native("ferrule_rocm", "ROCm's hipconfig")
    mapped = map(Path, (detection.ROOT / "proc/self/maps").read_text().split())
    if len({path for path in mapped if path.name.startswith("libamdhip64")}) > 1:
        return None, (
            "The native kernels were built with another ROCm than torch's, so Triton's serve in "
            "their place. For faster decoding, install ferrule-rocm again with the same version."
        )
    return native, note
