"""Names what an installation lacks, before torch_npu fails on it obscurely."""

import ctypes
import re
from importlib import metadata

import torch


def require_matching_torch() -> None:
    try:
        adapter = metadata.version("torch_npu")
    except metadata.PackageNotFoundError:
        raise RuntimeError("torch_npu is not installed: pip install torch-npu") from None
    needed = _release(adapter)
    remedy = f"install the CPU build of torch=={needed}, as pytorch.org describes"
    if _release(torch.__version__) != needed:
        raise RuntimeError(
            f"torch_npu {adapter} needs torch {needed}, but this is {torch.__version__}: {remedy}"
        )
    if torch.version.cuda or torch.version.hip:
        raise RuntimeError(
            f"torch_npu needs a CPU build of torch, but {torch.__version__} is for GPUs: {remedy}"
        )


def require_cann() -> None:
    for library in "libascendcl.so", "libhccl.so":
        _require(library, "CANN", "/usr/local/Ascend/ascend-toolkit/set_env.sh")


def require_nnal() -> None:
    _require("libatb.so", "CANN's NNAL package", "/usr/local/Ascend/nnal/atb/set_env.sh")


def _require(library: str, package: str, script: str) -> None:
    try:
        ctypes.CDLL(library)
    except OSError as error:
        raise RuntimeError(
            f"{package} is missing or not set up ({error}): install it, then run "
            f"`source {script}`, or that script wherever you put it"
        ) from None


def _release(version: str) -> str:
    """2.13.0 of 2.13.0+cpu, 2.13.0.post2 or 2.13.0rc1."""
    return re.split(r"\.?[^\d.]", version)[0]
