"""The frontend and an engine, joined in one process."""

import contextlib
import threading
from collections.abc import Generator, Iterator, Sequence

from ferrule.config import EngineConfig
from ferrule.discovery import Plugins
from ferrule.engine.engine import Engine
from ferrule.errors import FerruleError, describe
from ferrule.executor.local import LocalExecutor
from ferrule.frontend import requests
from ferrule.frontend.dispatch import Dispatcher, Inbox
from ferrule.frontend.generation import Generation
from ferrule.frontend.prompts import PromptReader, Tokenization
from ferrule.models.checkpoint import Checkpoint
from ferrule.outputs import RequestOutput
from ferrule.processors import resolve_processors
from ferrule.protocol import Finish
from ferrule.sampling_params import SamplingParams
from ferrule.tokens.tokenizer import load_tokenizer
from ferrule.worker.worker import Worker


class Pipeline:
    """Whichever caller waits for output drives the engine, for the other callers too."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        plugins = Plugins(config.platform)
        processors = plugins.logits_processors() + resolve_processors(
            config.logits_processors or ()
        )
        platform = plugins.start()
        checkpoint = Checkpoint(config)
        worker = Worker(config, checkpoint, platform)
        self.default_params = requests.default_params(config, checkpoint.generation)
        self.tokenizer = None
        if not config.skip_tokenizer_init:
            family = checkpoint.settings["model_type"]
            self.tokenizer = load_tokenizer(config, checkpoint.folder, family)
        eos = requests.eos_token_ids(self.tokenizer, checkpoint.settings, checkpoint.generation)

        self.executor = LocalExecutor(worker, processors)
        self.engine = Engine(config, self.executor)
        limits = self.executor.limits
        self.prompts = PromptReader(self.tokenizer, limits)
        self._maker = requests.RequestMaker(config, limits, self.tokenizer, eos, processors)
        self._dispatcher = Dispatcher(self.tokenizer)
        self._lock = threading.RLock()
        self._in_step = False
        self._abandoned: list[int] = []

    def check(
        self,
        prompts: Sequence[object],
        params: Sequence[SamplingParams],
        priorities: Sequence[int],
        tokenization: Tokenization,
    ) -> list[Generation]:
        """Checks every request before any runs, so that a bad one leaves nothing half begun."""
        generations = []
        for index, given in enumerate(prompts):
            try:
                prompt = self.prompts.read(given, tokenization)
                samples = self._maker.make(prompt, params[index], priorities[index])
            except FerruleError as error:
                place = f"prompt {index}: " if len(prompts) > 1 else ""
                raise FerruleError(f"{place}{error}") from None
            generations.append(self._dispatcher.prepare(prompt, samples))
        return generations

    def run(self, generations: list[Generation]) -> Generator[Generation, None, None]:
        """Yields a generation whenever it has news. If the caller leaves, the rest are aborted."""
        inbox: Inbox = {}
        unfinished = set(generations)
        try:
            with self._driving():
                for generation in generations:
                    self._dispatcher.open(generation, inbox)
                    for completion in generation.completions:
                        self.engine.add(completion.request)
            while unfinished:
                with self._driving():
                    if not inbox:
                        for request_id in self._dispatcher.dispatch(self.engine.step()):
                            self.engine.abort(request_id)
                    news = list(inbox)
                    inbox.clear()
                    unfinished.difference_update(item for item in news if item.finished)
                yield from news
        finally:
            with self._lock:
                self._abandoned += [c.request.id for left in unfinished for c in left.completions]
                # The garbage collector can close a stream in the middle of another's step.
                if not self._in_step:
                    self._abort_abandoned()

    def take(self, generation: Generation) -> RequestOutput:
        with self._lock:
            return generation.take()

    def reset_prefix_cache(self) -> None:
        with self._lock:
            self.engine.scheduler.pool.forget()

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
