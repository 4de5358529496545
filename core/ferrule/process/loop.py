"""The child's loop: it takes orders between steps, and reports each step."""

import gc
import time
from concurrent.futures import Future

from ferrule.config import EngineConfig
from ferrule.engine.engine import Engine
from ferrule.executor import upkeep
from ferrule.executor.local import LocalExecutor
from ferrule.phases import phase
from ferrule.process import messages
from ferrule.process.channel import Channel
from ferrule.process.messages import Failed, Order
from ferrule.process.parcel import unpack
from ferrule.process.preparations import Preparations
from ferrule.protocol import EngineOutput, Finish, Request
from ferrule.tokens.grammars import Grammars

_POLL_SECONDS = 0.0005


class Loop:
    """While there is an obstacle, such as sleep, any requests stay in the queue."""

    def __init__(self, config: EngineConfig, executor: LocalExecutor, channel: Channel) -> None:
        self._engine, self._executor, self._channel = Engine(config, executor), executor, channel
        self._preparations = Preparations(executor.worker.library)
        self._preparing: dict[int, tuple[Request, list[Future[None]]]] = {}
        self._pinning: dict[int, Future[None]] = {}
        self._obstacle: str | None = None
        self._pulse_seconds, self._reported_at = config.step_timeout / 4, 0.0

    def run(self) -> None:
        self._get_ready()
        while True:
            is_preparing = self._preparing or self._pinning
            patience = 0 if self._can_step else _POLL_SECONDS if is_preparing else None
            with phase("receive"):
                for order in self._channel.receive(patience):
                    self._obey(order)
                self._take_prepared()
            if self._can_step:
                output = self._engine.step()
                with phase("send"):
                    self._report(output)
            elif is_preparing and time.monotonic() > self._reported_at + self._pulse_seconds:
                self._report(None)  # or a slow disk would look like a step that hangs

    @property
    def _can_step(self) -> bool:
        return self._engine.busy and not self._obstacle

    def _get_ready(self) -> None:
        self._preparations.finish_reading()  # which pins memory, and that would spoil a capture
        self._executor.runner.graphs.capture_all()
        gc.freeze()  # or each full collection would stall a step to walk all that was loaded

    def _obey(self, order: Order) -> None:
        match order:
            case messages.Add(requests):
                for request in requests:
                    if tasks := self._preparations.begin(request):
                        self._preparing[request.id] = request, tasks
                    else:
                        self._engine.add(request)
            case messages.Abort(request_ids):
                for request_id in request_ids:
                    _, tasks = self._preparing.pop(request_id, (None, []))
                    for task in tasks:
                        task.cancel()
                    self._engine.abort(request_id)
                if not self._can_step:
                    self._report(None)
            case messages.Open(alphabet):
                self._preparations.grammars = Grammars(alphabet) if alphabet else None
                self._channel.send(messages.Done())
            case messages.Unpin(adapter):
                self._preparations.unpin(adapter)
            case messages.Do(number, messages.Pin(adapter)):
                self._pinning[number] = self._preparations.pin(adapter)
            case messages.Do(number, action):
                self._channel.send(messages.Done(number, self._attempt(action)))

    def _take_prepared(self) -> None:
        for request, tasks in list(self._preparing.values()):
            if all(task.done() for task in tasks):
                del self._preparing[request.id]
                if failure := _failure(*tasks):
                    finished = {request.id: Finish("error", failure.cause, failure.field)}
                    self._report(EngineOutput([], [], None, {}, {}, finished, time.monotonic()))
                else:
                    self._engine.add(request)
        for number in [number for number, task in self._pinning.items() if task.done()]:
            self._channel.send(messages.Done(number, _failure(self._pinning.pop(number))))

    def _attempt(self, action: messages.Action) -> Failed | None:
        """Whatever goes wrong, the worker knows whether it can still serve."""
        worker, failure = self._executor.worker, None
        self._channel.send(messages.Condition(worker.is_sleeping, self._obstacle, is_at_work=True))
        try:
            self._do(action)
            if self._obstacle and not upkeep.obstacle(worker):
                self._get_ready()
        except Exception as error:
            failure = Failed.of(error)
        self._obstacle = upkeep.obstacle(worker)
        self._channel.send(messages.Condition(worker.is_sleeping, self._obstacle))
        self._report(None)
        return failure

    def _do(self, action: messages.Action) -> None:
        engine, worker = self._engine, self._executor.worker
        match action:
            case "reset_prefix_cache":
                engine.scheduler.pool.forget()
            case "start_profile":
                self._executor.profiler.start()
            case "stop_profile":
                self._executor.profiler.stop()
            case messages.Sleep(level):
                gc.unfreeze()  # or the graphs and buffers could never be collected
                upkeep.sleep(engine, worker, level)
            case messages.Wake(tags):
                upkeep.wake_up(worker, tags)
            case messages.Update(weights):
                new = unpack(weights) if isinstance(weights, messages.Parcel) else weights
                upkeep.update_weights(engine, worker, new)

    def _report(self, output: EngineOutput | None) -> None:
        self._reported_at = time.monotonic()
        self._channel.send(messages.Report(output, self._engine.scheduler.load))


def _failure(*tasks: Future[None]) -> Failed | None:
    return next((Failed.of(error) for task in tasks if (error := task.exception())), None)
