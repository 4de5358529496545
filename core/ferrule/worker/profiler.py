"""Traces of the host and the device, for Perfetto or Chrome."""

import contextlib
import time

import torch

from ferrule import phases
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError


class Profiler:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._running: contextlib.ExitStack | None = None

    def start(self) -> None:
        folder = self._config.trace_folder
        if self._running:
            raise FerruleError("the profiler is running already: stop it first")
        path = folder / f"ferrule-{time.time_ns()}.pt.trace.json.gz"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            path.touch()
        except OSError as error:
            raise FerruleError(f"cannot write a trace in {folder}: {error.strerror}") from None
        self._running = contextlib.ExitStack()
        self._running.enter_context(
            torch.profiler.profile(on_trace_ready=lambda done: done.export_chrome_trace(str(path)))
        )
        self._running.enter_context(phases.marked_by(torch.profiler.record_function))

    def stop(self) -> None:
        """Writes the trace, if one was begun."""
        running, self._running = self._running, None
        if running:
            running.close()
