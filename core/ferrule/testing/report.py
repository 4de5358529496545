"""What a check found."""

import contextlib
import logging
import os
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

import ferrule
from ferrule.errors import FerruleError, describe

logger = logging.getLogger(__name__)


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise FerruleError(complaint)


@dataclass
class Result:
    """One kernel, over all the cases that it took."""

    operation: str
    kernel: str
    status: Literal["passed", "failed", "unchecked"] = "unchecked"
    cases: int = 0
    error: float | None = None
    """Of the case that came closest to its tolerance, or went furthest past it."""
    tolerance: float | None = None
    speedup: float | None = None
    """Over the reference, on the same device and in the same dtype."""
    note: str = ""
    """The first failure, or what went unchecked."""

    def measure(self, error: float, tolerance: float) -> None:
        self.cases += 1
        if error / tolerance >= (self.error or 0) / (self.tolerance or 1):
            self.error, self.tolerance = error, tolerance
        require(error <= tolerance, f"the error is {error:.2g}, and {tolerance:.2g} is allowed")
        if self.status == "unchecked":
            self.status = "passed"


@dataclass
class Report:
    results: list[Result] = field(default_factory=list)
    failure: str | None = None
    """The first, with its operation and its case. None if the platform passed."""

    def result(self, operation: str, kernel: type | str) -> Result:
        name = kernel if isinstance(kernel, str) else f"{kernel.__module__}.{kernel.__qualname__}"
        for result in self.results:
            if (result.operation, result.kernel) == (operation, name):
                return result
        self.results.append(Result(operation, name))
        return self.results[-1]

    @contextlib.contextmanager
    def case(self, result: Result, description: str) -> Iterator[None]:
        """Whatever is raised in here fails the result, and the check goes on."""
        try:
            yield
        except Exception as error:
            logger.debug("%s failed on %s", result.kernel, description, exc_info=True)
            if result.status != "failed":
                result.status, result.note = "failed", f"{description}: {_located(error)}"
            self.failure = self.failure or f"{result.operation} ({result.kernel}), {result.note}"


def _located(error: Exception) -> str:
    """With the innermost line of the plugin's own code, if the error came through any."""
    packages = (str(Path(module.__file__ or "").parent) + os.sep for module in (ferrule, torch))
    ours = (*packages, contextlib.__file__)
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame for frame in frames if not frame.filename.startswith(ours)]
    return describe(error) + (f" ({lines[-1].filename}:{lines[-1].lineno})" if lines else "")
