"""A pytest plugin: without a GPU, Triton's kernels run in its interpreter.

It loads before anything can import Triton. The interpreter keeps bfloat16 as integers, rounds to
it and to fp8 wrongly and multiplies the bits, so those two steps go through torch instead.
"""

import os

import numpy as np
import torch


def interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    dtypes = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
    dtypes |= {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e4b8: torch.float8_e4m3fnuz}
    tl.float8e4b8.to_ir = lambda builder: tl.float8e4b8

    def convert(data, source, target, rounding=None):
        raw = torch.from_numpy(np.array(data, order="C").reshape(-1).view(np.uint8))
        cast = raw.view(dtypes[source.scalar]).to(dtypes[target.scalar])
        return cast.view(torch.uint8).numpy().view(f"u{cast.itemsize}").reshape(data.shape)

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        data = convert(handle.data, handle.dtype, tl.float32).view(np.float32)
        return interpreter.TensorHandle(data, tl.float32)

    dot = interpreter.InterpreterBuilder.create_dot
    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(
        self, widened(a), widened(b), *rest
    )


def pytest_configure(config):
    if not torch.cuda.is_available():
        interpret()
        # The interpreter computes both sides of a `where` with numpy.
        config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton")
        config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:numpy")
