"""The frontend on an event loop, and its engine in a child process."""

import asyncio
import contextlib
import importlib
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ferrule.checks import checked
from ferrule.config import EngineConfig
from ferrule.discovery import Plugins
from ferrule.errors import EngineDeadError, FerruleError, UnavailableError, describe
from ferrule.frontend.dispatch import Dispatcher, Inbox
from ferrule.frontend.generation import Generation
from ferrule.frontend.intake import Intake, ModelText
from ferrule.models.checkpoint import Checkpoint
from ferrule.process import messages
from ferrule.process.parent import EngineProcess, encode
from ferrule.protocol import Finish

if TYPE_CHECKING:
    from ferrule.process.parcel import Tensors

_TICKS = 4
"""In `step_timeout`. Ticks count, not seconds, since the loop itself may have been held up."""
_DRAIN_POLL_SECONDS = 0.01


class Ticket:
    """One caller's generations. Any thread may make it, and then it belongs to the loop."""

    def __init__(self, generations: list[Generation], is_streamed: bool) -> None:
        self.generations, self.is_streamed = generations, is_streamed
        self.orders = b"".join(encode(messages.Add(each.requests)) for each in generations)
        self.num_open = len(generations)
        self.failure: Exception | None = None
        """What ended it, unless the engine or the caller did."""
        self._has_news = False
        self._waiter: asyncio.Future[None] | None = None

    async def news(self) -> None:
        """Waits until there is more to take. If it is not streamed, that is all of it."""
        if not self._has_news:
            self._waiter = asyncio.Future()
            await self._waiter
        self._has_news = False
        if self.failure:
            raise self.failure

    def wake(self) -> None:
        if not self._has_news:
            self._has_news = True
            if self._waiter and not self._waiter.done():
                self._waiter.set_result(None)


class AsyncPipeline:
    """Making one waits for the engine to be ready. Then it works on the loop that uses it."""

    def __init__(
        self, config: EngineConfig, on_report: Callable[[messages.Report], None] = lambda _: None
    ) -> None:
        """`on_report` hears of each step, before the step's tokens are handed out."""
        self.config, self._on_report = config, on_report
        self._process = EngineProcess(config)
        self._stop = weakref.finalize(self, self._process.stop)
        try:
            self._start()
        except BaseException:
            self._stop()
            raise
        self.death: EngineDeadError | None = None
        self._dispatcher = Dispatcher()
        self._inbox: Inbox = {}
        self._tickets: dict[Generation, Ticket] = {}
        self._actions: dict[int, asyncio.Future[messages.Failed | None]] = {}
        self._numbers = itertools.count()
        self.condition = messages.Condition()
        self._num_sleepers = 0
        self._silent_ticks: int | None = None
        """None while the engine owes nothing."""

    def _start(self) -> None:
        """Loads what text needs while the other process loads the model."""
        config, process = self.config, self._process
        if not config.skip_tokenizer_init:
            importlib.import_module("transformers.models.auto.tokenization_auto")
        process.expect(messages.Accepted)
        text = ModelText(config, Checkpoint(config))
        self.loaded = process.expect(messages.Loaded)
        processors = Plugins().logits_processors(config)
        self.intake, alphabet = Intake(config, text, self.loaded.limits, processors), None
        with contextlib.suppress(FerruleError):  # each request for a grammar will be told why
            alphabet = self.intake.guidance.grammars.alphabet
        process.send(encode(messages.Open(alphabet)))
        process.expect(messages.Done)

    def watch(self) -> None:
        """Raises if the engine is dead, and otherwise has the running loop look after it."""
        if self.death:
            raise EngineDeadError(*self.death.args)
        # The loop must not keep the pipeline, and so its process, alive.
        if self._process.attach(_weakly(self._hear)):
            self._wind()

    @property
    def obstacle(self) -> str | None:
        """Why it takes no requests, if it takes none."""
        going = "the engine is going to sleep" if self._num_sleepers else None
        return self.condition.obstacle or going

    def check_available(self) -> None:
        self.watch()
        if obstacle := self.obstacle:
            raise UnavailableError(obstacle)

    def open(self, ticket: Ticket) -> None:
        self.check_available()
        for generation in ticket.generations:
            self._dispatcher.open(generation, self._inbox)
            self._tickets[generation] = ticket
        self._send(ticket.orders)
        ticket.orders = b""

    def close(self, ticket: Ticket, failure: Exception | None = None) -> None:
        """Aborts whatever has not ended."""
        if not ticket.num_open:
            return
        ticket.failure = failure
        open_ones = (each for each in ticket.generations if each in self._tickets)
        request_ids = [request.id for each in open_ones for request in each.requests]
        for request_id in request_ids:
            self._dispatcher.close(request_id, Finish("abort"))
        self._deliver()
        if not self.death:
            self._send(encode(messages.Abort(request_ids)))

    def close_all(self, failure: Callable[[], Exception | None]) -> None:
        for ticket in set(self._tickets.values()):
            self.close(ticket, failure())

    async def do(self, action: messages.Action) -> None:
        self.watch()
        number = next(self._numbers)
        self._send(encode(messages.Do(number, action)))
        done = self._actions[number] = asyncio.Future()
        if failure := await done:
            raise failure.error()

    def tell(self, order: messages.Order) -> None:
        """For an order that the engine need not answer."""
        if not self.death:
            self._process.send(encode(order))

    async def sleep(
        self, level: object, mode: str, failure: Callable[[], Exception | None] = lambda: None
    ) -> None:
        """`failure` is for the requests that it aborts."""
        action = messages.Sleep(checked("level", level, Literal[1, 2]))
        checked("mode", mode, Literal["abort", "wait", "keep"])
        self.watch()
        self._num_sleepers += 1
        try:
            if mode == "abort":
                self.close_all(failure)
            while mode == "wait" and self._tickets and not self.condition.obstacle:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            await self.do(action)
        finally:
            self._num_sleepers -= 1

    async def wake_up(self, tags: Sequence[str] | None) -> None:
        await self.do(messages.Wake(checked("tags", tags, list[str] | None)))

    async def update_weights(self, new: "str | os.PathLike[str] | Tensors | None") -> None:
        if new is None or isinstance(new, str | os.PathLike):
            name = None if new is None else os.fspath(new)
            if name and os.path.isdir(name):  # noqa: PTH112
                name = str(Path(name).absolute())  # the child's working folder may be another
            return await self.do(messages.Update(name))
        from ferrule.process.parcel import pack  # it imports torch, which text does not need

        private = tempfile.TemporaryDirectory(prefix="ferrule-", ignore_cleanup_errors=True)
        try:
            parcel = await asyncio.to_thread(pack, new, Path(private.name, "tensors"))
            await self.do(messages.Update(parcel))
        finally:
            await asyncio.to_thread(private.cleanup)

    def shutdown(self) -> None:
        self._die("the engine was shut down")

    def _send(self, orders: bytes) -> None:
        self._silent_ticks = self._silent_ticks or 0
        self._process.send(orders)

    def _hear(self) -> None:
        """One step to each turn of the loop, so that its tokens go out before the next come in."""
        try:
            is_busy = 0
            match reply := self._process.receive():
                case messages.Report(output, load):
                    self._on_report(reply)
                    if output and (stopped := self._dispatcher.dispatch(output)):
                        self.tell(messages.Abort(stopped))
                    self._deliver()
                    is_busy = load.num_running or load.num_waiting
                case messages.Done(number, failure):
                    if not (done := self._actions.pop(number)).cancelled():
                        done.set_result(failure)
                case messages.Condition(_, obstacle):
                    if obstacle and not self.obstacle:  # nobody has asked to keep the requests
                        self.close_all(lambda: UnavailableError(obstacle))
                    self.condition = reply
                case _:
                    return
            self._silent_ticks = 0 if is_busy or self._tickets or self._actions else None
        except Exception as error:
            self._die(str(error) if isinstance(error, EngineDeadError) else describe(error))

    def _deliver(self) -> None:
        tickets = self._tickets
        for generation in self._inbox:
            ticket = tickets[generation]
            if not generation.num_open:
                del tickets[generation]
                ticket.num_open -= 1
            if ticket.is_streamed or not ticket.num_open:
                ticket.wake()
        self._inbox.clear()

    def _wind(self) -> None:
        asyncio.get_running_loop().call_later(
            self.config.step_timeout / _TICKS, _weakly(self._tick)
        )

    def _tick(self) -> None:
        if self._silent_ticks == _TICKS:
            self._die(f"a step has hung for over step_timeout={self.config.step_timeout:g} s")
        elif not self.death:
            is_excused = self.condition.is_at_work or self.condition.obstacle
            if self._silent_ticks is not None and not is_excused:
                self._silent_ticks += 1
            self._wind()

    def _die(self, cause: str) -> None:
        if self.death:
            return
        self.death = EngineDeadError(cause)
        self._stop()
        self.close_all(lambda: EngineDeadError(cause))
        while self._actions:
            if not (done := self._actions.popitem()[1]).cancelled():
                done.set_exception(EngineDeadError(cause))


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    return call
