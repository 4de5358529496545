"""One worker, in the caller's process."""

from collections.abc import Sequence

from ferrule.processors import AdapterLogitsProcessor
from ferrule.protocol import StepPlan
from ferrule.worker.pending import Pending
from ferrule.worker.profiler import Profiler
from ferrule.worker.runner import Runner
from ferrule.worker.worker import Worker


class LocalExecutor:
    def __init__(self, worker: Worker, processors: Sequence[type[AdapterLogitsProcessor]]) -> None:
        self.worker = worker
        self.limits = worker.start(processors)
        self.profiler = Profiler(worker.config)

    @property
    def runner(self) -> Runner:
        assert self.worker.runner, "the worker is asleep"
        return self.worker.runner

    def submit(self, plan: StepPlan) -> Pending:
        return self.runner.submit(plan)

    def close(self) -> None:
        """Gives the device's memory back."""
        self.profiler.stop()
        platform = self.worker.platform
        platform.module.synchronize(platform.device)
        del self.worker
        platform.release_memory()
