"""Launches kernels with the options that a device has, or only compiles them."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton

from ferrule.backend import Platform, Spec

MAX_COUNTERS = 1 << 16


class Target(NamedTuple):
    """What the tile rules and the kernels know of a device."""

    processors: int
    shared_bytes: int
    """The most shared memory that one program may have."""
    warp_size: int = 32
    dependent_launch: bool = False
    """A kernel can start while its predecessor runs, and prefetch to L2 meanwhile."""
    tensor_copies: bool = False
    """An engine copies whole tiles to shared memory (TMA)."""
    tensor_memory: bool = False
    """Large products gather in a memory of their own, and need more shared memory to feed it."""
    matrix_side: int = 8
    """A product with a shorter side than this gets no matrix instruction."""
    max_stages: int = 16
    """Of a loop's software pipeline."""
    launch_options: tuple[tuple[str, int], ...] = ()
    """For the vendor's Triton compiler, with every kernel."""
    fp8: torch.dtype | None = None
    """The kind that its matrix instructions take, if any."""


class Launcher:
    def __init__(self, target: Target, device: torch.device, native: Any = None) -> None:
        self.target, self.native = target, native
        self.counters = torch.zeros(MAX_COUNTERS, dtype=torch.int32, device=device)
        """For programs to count their arrivals. Each kernel leaves them at zero."""
        self.spare_bytes = 0
        """Shared memory that a layer's product in a small step leaves to the kernels after it."""
        self.settled: Callable[[], torch.Tensor | None] = lambda: None
        """Weakly, the latest result of a kernel that is known to wait before it releases. Kernels
        that follow may read that one's inputs before their own waits."""
        self._options = dict(target.launch_options, PDL=target.dependent_launch)
        if target.dependent_launch:
            self._options["launch_pdl"] = True  # other vendors' compilers refuse even False
        self.compiled: list[Any] | None = None
        """While it is a list, kernels are compiled into it instead of being run."""
        self._variants: set[tuple[object, ...]] = set()

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        if self.compiled is None:
            kernel.run(*args, grid=grid, warmup=False, **constants, **self._options)
            return
        variant = kernel, *constants.values(), *(getattr(x, "dtype", type(x)) for x in args)
        if variant not in self._variants:
            self._variants.add(variant)
            options = constants | self._options
            self.compiled.append(kernel.run(*args, grid=grid, warmup=True, **options))

    def call_native(self, name: str, dtype: torch.dtype, *args: Any) -> None:
        """Launches a kernel of csrc/gpu/ops.h, and adds the arguments that they all end with."""
        if self.compiled is None:
            plain = (
                x.data_ptr() if isinstance(x, torch.Tensor) else 0 if x is None else x for x in args
            )
            stream = torch.cuda.current_stream(self.counters.device).cuda_stream
            common = dtype == torch.bfloat16, self.target.dependent_launch, stream
            getattr(self.native, name)(*plain, *common)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Within it, kernels compile side by side and do not run."""
        compiled: list[Any] = []
        self.compiled = compiled
        index, threads = self.counters.device.index, min(16, len(os.sched_getaffinity(0)))
        try:
            with ThreadPoolExecutor(
                threads, "ferrule-compile", torch.cuda.set_device, (index,)
            ) as pool:
                with triton.AsyncCompileMode(pool):
                    yield
                kernels = {k.result() if hasattr(k, "result") else k for k in compiled}
                # Asking for `run` loads a kernel and builds its launcher, with a C compiler.
                list(pool.map(lambda kernel: kernel.run, kernels))
        finally:
            self.compiled = None


def launcher_of(platform: Platform) -> Launcher:
    launcher: Launcher = platform.launcher  # type: ignore[attr-defined]
    return launcher


def refuse_wide_dtype(spec: Spec) -> str | None:
    return None if spec.dtype in (torch.bfloat16, torch.float16) else "needs bfloat16 or float16"
