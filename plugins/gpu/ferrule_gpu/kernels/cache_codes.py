"""A cache of one byte an element: fp8 as uint8, or int8. A 16-bit cache passes through unchanged.

Products take the codes as float16, whatever the model's dtype: it holds each exactly, and is the
cheapest to reach. The keys' scales go into the queries, and the values' into the sums.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_hip_cdna4


@triton.jit
def widen(x):
    if x.dtype == tl.int8:  # float16 counts in ones from 1024 on
        biased = x.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480
        return biased.to(tl.float16, bitcast=True) - 1152
    elif x.dtype != tl.uint8:
        return x
    elif cuda_capability_geq(8, 9) or is_hip_cdna4():
        return x.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = x.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        return bits.to(tl.float16, bitcast=True) * 256


@triton.jit
def narrow(x, scales, Cache):
    """To the nearest of the cache's elements. Adding a large float32 rounds away the low bits."""
    dtype: tl.constexpr = Cache.dtype.element_ty
    if dtype == tl.int8:
        x = tl.minimum(tl.maximum(x / scales, -128.0), 127.0)
        return (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)
    elif dtype == tl.uint8:
        x /= scales
        size = tl.minimum(tl.abs(x), 448.0)
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 - 6)
        large = ((exponent + 20) << 23).to(tl.float32, bitcast=True)
        eighths = (size + large).to(tl.int32, bitcast=True) & 31
        return ((exponent - (127 - 6)) * 8 + eighths + tl.where(x < 0, 128, 0)).to(tl.uint8)
    else:
        return x.to(dtype)


@triton.jit
def as_queries(q, scales, Keys):
    if Keys.dtype.element_ty.is_int():
        return (q * scales).to(tl.float16)
    else:
        return q.to(Keys.dtype.element_ty)
