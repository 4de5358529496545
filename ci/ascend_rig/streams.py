"""Queues Python functions on the streams of runtime.cpp, where graphs can record them."""

import ctypes
import itertools
from collections.abc import Callable

import torch
from torch_npu import npu

_runtime = ctypes.CDLL("librig_runtime.so")
_runtime.rig_take_kernels.restype = ctypes.c_char_p
_ids = itertools.count()
_tasks: dict[int, tuple[Callable[[], None], bool]] = {}
_errors: list[Exception] = []


def submit(task: Callable[[], None]) -> None:
    stream, task_id = ctypes.c_void_p(npu.current_stream().npu_stream), next(_ids)
    _tasks[task_id] = task, _runtime.rig_is_recording(stream)
    _runtime.rig_submit(stream, ctypes.c_uint64(task_id))


def raise_pending() -> None:
    """Raises the first failure of a task since the last call."""
    if _errors:
        first = _errors[0]
        _errors.clear()
        raise first


def take_kernels() -> list[str]:
    """The CANN kernels that were launched since the last call."""
    return _runtime.rig_take_kernels().decode().split()


def _run(task_id: int) -> None:
    task, replayable = _tasks[task_id]
    if not replayable:
        del _tasks[task_id]
    try:
        with torch.inference_mode(), torch._C._DisableTorchDispatch():
            task()
    except Exception as error:  # it cannot cross the C frames
        _errors.append(error)


_runner = ctypes.CFUNCTYPE(None, ctypes.c_uint64)(_run)
_runtime.rig_set_runner(_runner)
