"""One run of the suite: which kernels take a case, and how they are loaded and timed."""

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ferrule.backend import Kernel, MatrixSpec, Platform, Spec, Weights
from ferrule.backend.formats import LARGEST
from ferrule.models.choice import refusal
from ferrule.testing.numerics import K, loaded, random_weights
from ferrule.testing.report import Report, Result, require

_TIMING_SECONDS = 0.02


@dataclasses.dataclass
class Trial:
    platform: Platform
    timed: bool
    report: Report = dataclasses.field(default_factory=Report)

    def takers(
        self, operation: str, interface: type[K], spec: Spec
    ) -> Iterator[tuple[type[K], Result]]:
        """Each class that takes the spec, or the reference if none does."""
        taken = False
        for kernel in self.platform.kernels:
            if issubclass(kernel, interface):
                if (reason := refusal(kernel, spec)) and _is_for_another_part(kernel, spec):
                    continue
                result = self.report.result(operation, kernel)
                if reason is None:
                    taken = True
                    if result.status == "unchecked":
                        result.note = ""
                    yield kernel, result
                elif result.status == "unchecked" and reason not in result.note:
                    result.note += f"; {reason}" if result.note else f"took no case: {reason}"
        if not taken:
            yield interface, self.report.result(operation, interface)

    def load(self, kernel: type[K], spec: Spec, weights: Weights) -> K:
        """Over other weights, since a second load must replace the first."""
        made = loaded(kernel, spec, random_weights(spec), self.platform)
        given = {name: self.upload(weight) for name, weight in weights.items()}
        made.load(dict(given))
        for name, weight in weights.items():
            require(torch.equal(given[name].cpu(), weight), f"load changed the given {name}")
        return made

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.platform.device, copy=True)

    def wants_time(self, result: Result) -> bool:
        """A plugin's kernel is timed once, on the first spec that it takes."""
        is_reference = result.kernel.startswith("ferrule.backend.")
        return self.timed and result.speedup is None and not is_reference

    def speedup(self, kernel: Callable[[], object], reference: Callable[[], object]) -> float:
        return self._seconds(reference) / self._seconds(kernel)

    def _seconds(self, call: Callable[[], object]) -> float:
        """Of one call among several in a row, after one that warms up."""
        count, seconds = 0, 0.0
        while count < 2 or seconds < _TIMING_SECONDS:
            count, start = 2 * count or 1, time.perf_counter()
            for _ in range(count):
                call()
            self.platform.module.synchronize(self.platform.device)
            seconds = time.perf_counter() - start
        return seconds / count


def _is_for_another_part(kernel: type[Kernel[Any]], spec: Spec) -> bool:
    """Quantised matrices have parts of their own."""
    handles_codes = not LARGEST.keys().isdisjoint(kernel.handles)
    return isinstance(spec, MatrixSpec) and handles_codes != bool(spec.format)


def label(spec: Spec) -> str:
    """Such as "bfloat16 in_features=72 out_features=50 norm bias"."""
    words = [str(spec.dtype).removeprefix("torch.")]
    if isinstance(spec, MatrixSpec) and spec.format:
        words.append(str(spec.format))
    for name, value in vars(spec).items():
        if type(value) in (int, str):
            words.append(f"{name}={value}")
        elif name in spec.features:
            words.append(name)
    return " ".join(words)
