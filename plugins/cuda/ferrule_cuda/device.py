"""Starts a GPU, and describes it to ferrule-gpu."""

from typing import Any

import torch

from ferrule.backend import Kernel, Platform


def start(rank: int) -> Platform:
    if torch.version.cuda is None:
        raise RuntimeError(f"torch {torch.__version__} is not built for CUDA; install one that is")
    torch.cuda.init()
    torch.cuda.set_device(rank)
    card: Any = torch.cuda.get_device_properties(rank)
    if card.major < 8:
        raise RuntimeError(f"the {card.name} is older than Ampere (compute capability 8.0)")

    from ferrule_cuda.attention import ClusterAttention, HopperAttention
    from ferrule_cuda.linear import HopperLinear
    from ferrule_cuda.lora import CudaLora
    from ferrule_cuda.quantised import CudaQuantisedLinear, HopperQuantisedLinear
    from ferrule_gpu import GpuPlatform, Target, load_native

    target = Target(
        processors=card.multi_processor_count,
        shared_bytes=card.shared_memory_per_block_optin,
        dependent_launch=card.major >= 9,
        tensor_copies=card.major >= 9,
        tensor_memory=card.major in (10, 11),
        fp8=torch.float8_e4m3fn if (card.major, card.minor) >= (8, 9) else None,
    )
    native, note = load_native("ferrule_cuda", "nvcc")
    if native is not None and card.major >= 9 and native.architecture() < 90:
        # Such code lacks the waits that dependent launch relies on.
        native = None
        note = "The native kernels were built for an older GPU: reinstall to use them."
    platform = GpuPlatform("cuda", torch.device("cuda", rank), target, native)
    platform.notes = [note]
    if native is not None:
        own: list[type[Kernel[Any]]] = [CudaQuantisedLinear]
        if card.major == 9:
            own = [HopperLinear, HopperQuantisedLinear, HopperAttention]
        elif card.major > 9:
            own.append(ClusterAttention)
        platform.kernels = (*own, CudaLora, *platform.kernels)
    if card.total_memory >= 40 * 10**9:
        platform.max_num_seqs, platform.max_num_batched_tokens = 512, 8192
    return platform
