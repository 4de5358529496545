"""The loop: plan the next step while the device runs this one, then take in its tokens."""

import time
from collections import deque
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ferrule.config import EngineConfig
from ferrule.engine.scheduler import Scheduler
from ferrule.phases import phase
from ferrule.protocol import EngineOutput, Finish, Ints, Limits, Request, StepPlan, StepResult


class Future(Protocol):
    def wait(self) -> StepResult: ...


class Executor(Protocol):
    """Runs steps in the order in which they are submitted."""

    @property
    def limits(self) -> Limits: ...

    def submit(self, plan: StepPlan) -> Future: ...


class _Flight(NamedTuple):
    future: Future
    indices: NDArray[np.intp]
    """Of the plan's rows that sample a token."""
    rows: Ints
    request_ids: NDArray[np.int64]
    num_cached_tokens: dict[int, int]
    launched_at: float


class Engine:
    def __init__(self, config: EngineConfig, executor: Executor) -> None:
        self._executor = executor
        limits = executor.limits
        # The experts of cached tokens are kept by the slots of layers that hold every token.
        unrecorded = config.enable_return_routed_experts and not limits.keeps_every_token
        caching = config.enable_prefix_caching and not unrecorded
        self.scheduler = Scheduler(limits, config.scheduling_policy, caching)
        self._depth = 2 if config.async_scheduling else 1
        self._flights: deque[_Flight] = deque()
        # Any token that has ever been a stop token, so that a step looks closely at few requests.
        self._may_stop = np.zeros(limits.vocab_size, bool)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences or self._flights)

    def add(self, request: Request) -> None:
        self._may_stop[list(request.ending_token_ids)] = True
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        self.scheduler.remove(request_id)

    def start_over(self) -> None:
        """Forgets the steps in flight and all that is cached, but none of the requests."""
        self._flights.clear()
        self.scheduler.start_over()

    def step(self) -> EngineOutput:
        """Waits for the oldest step, with the next one queued behind it. Call only while busy."""
        while len(self._flights) < self._depth:
            # A request cannot be preempted while a token of its own is still on the device.
            with phase("schedule"):
                plan = self.scheduler.plan(may_preempt=not self._flights)
            if plan is None:
                break
            self._flights.append(self._launch(plan))
        flight = self._flights.popleft()
        with phase("wait"):
            result = flight.future.wait()
        with phase("update"):
            return self._land(flight, result)

    def _launch(self, plan: StepPlan) -> _Flight:
        now, running = time.monotonic(), self.scheduler.running
        future = self._executor.submit(plan)
        indices = (running.computed[plan.rows] >= running.prefill[plan.rows]).nonzero()[0]
        rows = plan.rows[indices]
        starts = plan.starts[len(plan.rows) - len(plan.admitted) :].tolist()
        cached = {new.request.id: start for new, start in zip(plan.admitted, starts, strict=True)}
        return _Flight(future, indices, rows, running.request_ids[rows], cached, now)

    def _land(self, flight: _Flight, result: StepResult) -> EngineOutput:
        running = self.scheduler.running
        finished = dict(result.errors)
        for request_id in flight.request_ids[result.token_ids[flight.indices] < 0].tolist():
            if sequence := self.scheduler.sequences.get(request_id):
                finished.setdefault(request_id, _no_token(sequence.request))
        for request_id in finished:
            self.scheduler.remove(request_id)

        wanted = running.request_ids[flight.rows] == flight.request_ids  # not ended meanwhile
        indices, rows = flight.indices[wanted], flight.rows[wanted]
        token_ids, lengths = result.token_ids[indices], running.known[rows] + 1
        running.token_ids[rows, lengths - 1] = token_ids
        running.known[rows] = lengths
        request_ids = flight.request_ids[wanted].tolist()

        for i in (self._may_stop[token_ids] | (lengths == running.max_length[rows])).nonzero()[0]:
            request = running.sequences[rows[i]].request
            if finish := _finish(request, int(token_ids[i]), int(lengths[i])):
                finished[request.id] = finish
                self.scheduler.remove(request.id)
        logprobs = result.logprobs.select(indices) if result.logprobs else None
        return EngineOutput(
            request_ids,
            token_ids.tolist(),
            logprobs,
            result.prompt_logprobs,
            flight.num_cached_tokens,
            finished,
            flight.launched_at,
            result.routes,
        )


def _finish(request: Request, token_id: int, length: int) -> Finish | None:
    if token_id in request.eos_token_ids and not request.params.ignore_eos:
        return Finish("stop")
    if token_id in (request.params.stop_token_ids or ()):
        return Finish("stop", token_id)
    return Finish("length") if length == request.max_length else None


def _no_token(request: Request) -> Finish:
    if request.grammar or request.thinking:
        field = "structured_outputs" if request.grammar else "thinking_token_budget"
        return Finish("error", f"{field} calls for a token that is otherwise forbidden", field)
    return Finish(
        "error",
        "no token can be sampled: the logits are NaN, infinite or all forbidden. Check the weights "
        "and any logits processor, and in float16 try another dtype",
    )
