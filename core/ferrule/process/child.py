"""The engine's own process. It serves one socket, and ends when its parent does."""

import gc
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from ferrule.config import EngineConfig
from ferrule.engine.engine import Engine
from ferrule.errors import FerruleError, describe
from ferrule.phases import phase
from ferrule.process import messages
from ferrule.process.messages import Order, Reply
from ferrule.protocol import EngineOutput, Finish, Request
from ferrule.tokens.grammars import Grammars

if TYPE_CHECKING:
    from ferrule.executor.local import LocalExecutor

logger = logging.getLogger("ferrule")

_COMPILE_POLL_SECONDS = 0.0005


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._frames: messages.Frames[Order] = messages.Frames(Order)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, reply: Reply) -> None:
        """Waits while the parent is behind, which holds the engine to its pace."""
        self._socket.sendall(messages.framed(reply))

    def receive(self, seconds: float | None) -> Iterator[Order]:
        """What has come, or comes within so long. There may be nothing whole yet."""
        if self._poll.poll(None if seconds is None else seconds * 1000):
            if not (data := self._socket.recv(2**18)):
                raise ConnectionError("the parent has closed the channel")
            self._frames.feed(data)
        return iter(self._frames)


class Loop:
    """Takes orders between steps. A grammar compiles on another thread, while its requests wait."""

    def __init__(self, config: EngineConfig, executor: "LocalExecutor", channel: Channel) -> None:
        self._engine, self._executor, self._channel = Engine(config, executor), executor, channel
        self._grammars: Grammars | None = None
        self._compiler = ThreadPoolExecutor(4, "ferrule-grammar")
        self._compiling: dict[int, tuple[Request, Future[None]]] = {}

    def run(self) -> None:
        engine, channel = self._engine, self._channel
        while True:
            patience = 0 if engine.busy else _COMPILE_POLL_SECONDS if self._compiling else None
            with phase("receive"):
                for order in channel.receive(patience):
                    self._obey(order)
                self._add_compiled()
            if engine.busy:
                output = engine.step()
                with phase("send"):
                    self._report(output)

    def _obey(self, order: Order) -> None:
        match order:
            case messages.Add(requests):
                self._add(requests)
            case messages.Abort(request_ids):
                for request_id in request_ids:
                    if waiting := self._compiling.pop(request_id, None):
                        waiting[1].cancel()
                    self._engine.abort(request_id)
                if not self._engine.busy:
                    self._report(None)
            case messages.Open(alphabet):
                self._grammars = Grammars(alphabet) if alphabet else None
                self._channel.send(messages.Done())
            case messages.Do(action):
                self._channel.send(self._do(action))

    def _add(self, requests: list[Request]) -> None:
        for request in requests:
            if request.grammar and self._grammars:
                compiled = self._compiler.submit(self._grammars.prepare, request.grammar)
                self._compiling[request.id] = request, compiled
            else:
                self._engine.add(request)

    def _add_compiled(self) -> None:
        for request, compiled in [each for each in self._compiling.values() if each[1].done()]:
            del self._compiling[request.id]
            if error := compiled.exception():
                finished = {request.id: Finish("error", describe(error))}
                self._report(EngineOutput([], [], None, {}, {}, finished, time.monotonic()))
            else:
                self._engine.add(request)

    def _report(self, output: EngineOutput | None) -> None:
        self._channel.send(messages.Report(output, self._engine.scheduler.load))

    def _do(self, action: messages.Action) -> messages.Done:
        actions = {
            "reset_prefix_cache": self._engine.scheduler.pool.forget,
            "start_profile": self._executor.profiler.start,
            "stop_profile": self._executor.profiler.stop,
        }
        try:
            actions[action]()
        except FerruleError as error:
            return messages.Done(str(error))
        return messages.Done()


def _serve(channel: Channel) -> None:
    while (start := next(channel.receive(None), None)) is None:
        pass
    assert isinstance(start, messages.Start)
    config = start.config
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(start.log_level)

    # These import torch, which takes a while: by now the parent's death would be seen.
    from ferrule.discovery import Plugins
    from ferrule.executor.local import LocalExecutor
    from ferrule.models.checkpoint import Checkpoint
    from ferrule.worker.worker import Worker

    plugins = Plugins(config.platform)
    processors, platform = plugins.logits_processors(config), plugins.start()
    worker = Worker(config, Checkpoint(config), platform, plugins.families())
    channel.send(messages.Accepted())
    executor = LocalExecutor(worker, processors)
    dtype = str(worker.model.sizes.dtype).removeprefix("torch.")
    channel.send(messages.Loaded(executor.limits, platform.name, dtype))
    executor.runner.graphs.capture_all()
    gc.freeze()  # or each full collection would stall a step to walk all that was loaded
    Loop(config, executor, channel).run()


def _end_with_parent() -> None:
    """Standard input is a pipe that the parent holds open and never writes to."""
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    # A service manager signals every process at once, and the parent may still be draining.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    try:
        _serve(channel)
    except ConnectionError:
        pass
    except Exception as error:
        if not isinstance(error, FerruleError):
            logger.exception("The engine has failed.")
        channel.send(messages.Failed(describe(error), isinstance(error, FerruleError)))
    finally:
        os._exit(1)  # without waiting for a device or a thread that may be stuck


if __name__ == "__main__":
    main()
