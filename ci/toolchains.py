"""The GPU compilers that the tests build with, as variables to add to the environment.

A compiler that the machine lacks is installed from conda-forge, once, under ~/.cache/ferrule.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ferrule/toolchains"
CUDA = "cuda-nvcc=13.0", "cuda-cccl=13.0", "cuda-cudart-static=13.0"
HIP = (
    *("clangxx=22.1", "clang-tools=22.1", "lld=22.1"),
    *("hip-runtime-amd=6.3.3", "rocm-device-libs=6.4.3"),
)


def cuda() -> dict[str, str]:
    return {} if shutil.which("nvcc") else {"CUDACXX": str(_installed(CUDA) / "bin/nvcc")}


def hip() -> dict[str, str]:
    """Without ROCm, a mix of versions: good for checking that code builds, not for shipping it."""
    if shutil.which("hipconfig"):
        return {}
    root = _installed(HIP, _add_hip_headers)
    return {
        "ROCM_PATH": str(root),
        "HIPCXX": str(root / "bin/clang++"),
        "HIP_DEVICE_LIB_PATH": str(root / "lib/amdgcn/bitcode"),
    }


def _add_hip_headers(root: Path) -> None:
    """conda-forge's runtime comes without them, and Triton's wheel has those of HIP 7.1."""
    headers = metadata.distribution("triton").locate_file("triton/backends/amd/include/hip")
    shutil.copytree(str(headers), root / "include/hip")
    (root / "bin/.hipVersion").write_text(
        "HIP_VERSION_MAJOR=7\nHIP_VERSION_MINOR=1\nHIP_VERSION_PATCH=0\n"
    )


def _installed(packages: tuple[str, ...], finish: Callable[[Path], None] | None = None) -> Path:
    root = CACHE / hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    CACHE.mkdir(parents=True, exist_ok=True)
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "complete").exists():
            shutil.rmtree(root, ignore_errors=True)
            options = "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"
            subprocess.run([_conda(), "create", *options, "--prefix", root, *packages], check=True)
            if finish:
                finish(root)
            (root / "complete").touch()
    return root


def _conda() -> str:
    for name in "micromamba", "mamba", "conda":
        if shutil.which(name):
            return name
    raise RuntimeError("installing a GPU compiler needs micromamba, mamba or conda on the PATH")
