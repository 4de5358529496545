"""The frontend and an engine, joined in one process."""

import contextlib
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence

from torch import Tensor

from ferrule.config import EngineConfig
from ferrule.discovery import Plugins
from ferrule.engine.engine import Engine
from ferrule.errors import FerruleError, describe
from ferrule.executor import upkeep
from ferrule.executor.local import LocalExecutor
from ferrule.frontend.dispatch import Dispatcher, Inbox
from ferrule.frontend.generation import Generation
from ferrule.frontend.intake import Intake, ModelText
from ferrule.models.checkpoint import Checkpoint
from ferrule.outputs import RequestOutput
from ferrule.phases import phase
from ferrule.protocol import Finish
from ferrule.worker.custody import NewWeights
from ferrule.worker.worker import Worker


class Pipeline:
    """Whichever caller waits for output drives the engine, for the other callers too."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        plugins = Plugins(config.platform)
        processors = plugins.logits_processors(config)
        platform, checkpoint = plugins.start(), Checkpoint(config)
        worker = Worker(config, checkpoint, platform, plugins.families())
        text = ModelText(config, checkpoint)
        self.executor = LocalExecutor(worker, processors)
        self.engine = Engine(config, self.executor)
        self.intake = Intake(config, text, self.executor.limits, processors)
        self._dispatcher = Dispatcher()
        self._lock = threading.RLock()
        self._in_step = False
        self._abandoned: list[int] = []

    def run(self, generations: list[Generation]) -> Generator[Generation, None, None]:
        """Yields a generation whenever it has news. If the caller leaves, the rest are aborted."""
        inbox: Inbox = {}
        unfinished = set(generations)
        for request in (request for each in generations for request in each.requests):
            if request.grammar:
                self.intake.guidance.grammars.prepare(request.grammar)
            if request.adapter:
                self.executor.worker.library.prepare(request.adapter)
        with self._lock:
            self._check_awake()
        try:
            with self._driving():
                for generation in generations:
                    self._dispatcher.open(generation, inbox)
                    for request in generation.requests:
                        self.engine.add(request)
            while unfinished:
                with self._driving():
                    if not inbox:
                        self._step()
                    news = list(inbox)
                    inbox.clear()
                    unfinished.difference_update(item for item in news if item.finished)
                yield from news
        finally:
            with self._lock:
                self._abandoned += [request.id for left in unfinished for request in left.requests]
                # The garbage collector can close a stream in the middle of another's step.
                if not self._in_step:
                    self._abort_abandoned()

    def take(self, generation: Generation) -> RequestOutput:
        with self._lock:
            return generation.take()

    def reset_prefix_cache(self) -> None:
        with self._lock:
            self.engine.scheduler.pool.forget()

    def sleep(self, level: int) -> None:
        with self._lock:
            upkeep.sleep(self.engine, self.executor.worker, level)
            self.engine = Engine(self.config, self.executor)
            self._dispatcher.close_all(Finish("abort"))

    def wake_up(self, tags: Sequence[str] | None) -> None:
        with self._lock:
            upkeep.wake_up(self.executor.worker, tags)

    def update_weights(self, new: NewWeights | Iterable[tuple[str, Tensor]]) -> None:
        with self._lock:
            upkeep.update_weights(self.engine, self.executor.worker, new)

    def _check_awake(self) -> None:
        if obstacle := upkeep.obstacle(self.executor.worker):
            raise FerruleError(obstacle)

    def _step(self) -> None:
        self._check_awake()
        output = self.engine.step()
        with phase("detokenise"):
            for request_id in self._dispatcher.dispatch(output):
                self.engine.abort(request_id)

    @contextlib.contextmanager
    def _driving(self) -> Iterator[None]:
        """Ctrl-C can strike between planning a step and running it, so it costs the whole state."""
        with self._lock:
            try:
                self._in_step = True
                yield
                self._abort_abandoned()
            except BaseException as error:
                self.engine = Engine(self.config, self.executor)
                self._dispatcher.close_all(Finish("error", describe(error)))
                raise
            finally:
                self._in_step = False

    def _abort_abandoned(self) -> None:
        while self._abandoned:
            request_id = self._abandoned.pop()
            self._dispatcher.close(request_id, Finish("abort"))
            self.engine.abort(request_id)
