"""Keeps torch and transformers usable where torch_npu is installed and CANN is not.

Both import torch_npu if they can find it, and without CANN that import fails and takes them with
it. No hook of ferrule's comes early enough, so a .pth file runs this as Python starts.
"""

import os
import sys


def lacks_cann() -> bool:
    if "ASCEND_HOME_PATH" in os.environ:  # spares each process on an NPU host the loading
        return False
    import ctypes

    try:
        ctypes.CDLL("libhccl.so")
    except OSError:
        return True
    return False


if lacks_cann():
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    sys.modules["torch_npu"] = None  # type: ignore[assignment]  # Python's mark for "not installed"
