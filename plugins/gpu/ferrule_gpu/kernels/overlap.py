"""Programmatic dependent launch: a kernel starts, and fetches, while its predecessor still runs.

Before `wait` a kernel writes nothing, and reads only what is constant during the step: weights,
the step's layout, and tokens cached by earlier steps. At least one program of every kernel waits,
which makes the order of completion transitive. So if a kernel is known to follow one that waits
before it releases, it may also read what was written before that one. Without PDL all of this
compiles to nothing.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda

# When a kernel lets the next one start. Sooner hides more latency, but takes room from itself.
AT_START = tl.constexpr(0)
AFTER_WAIT = tl.constexpr(1)
AFTER_LOOP = tl.constexpr(2)


@triton.jit
def wait(PDL: tl.constexpr):
    """Until the previous kernel has ended, and its writes can be seen."""
    if PDL:
        cuda.gdc_wait()


@triton.jit
def release_if(now, PDL: tl.constexpr):
    if PDL:
        if now:
            cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers, num_bytes, PDL: tl.constexpr):
    """Starts a fetch to L2 for each positive size, a multiple of 16. Takes one element a thread."""
    if PDL:
        tl.inline_asm_elementwise(
            """{
                .reg .pred wanted;
                setp.gt.s32 wanted, $2, 0;
                @wanted cp.async.bulk.prefetch.L2.global [$1], $2;
                mov.u32 $0, 0;
            }""",
            "=r,l,r",
            [pointers.to(tl.int64), num_bytes],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def is_last_to_arrive(Counter, count):
    """True in the last of `count` programs, which then sees what the others have stored."""
    tl.debug_barrier()
    last = tl.atomic_add(Counter, 1, sem="acq_rel") == count - 1
    tl.store(Counter, 0, mask=last)
    return last
