"""Starts an engine's process, talks to it from an event loop, and sees it die."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

import msgspec

from ferrule.config import EngineConfig
from ferrule.errors import EngineDeadError, FerruleError, describe
from ferrule.process import messages
from ferrule.process.messages import Order, Reply

Expected = TypeVar("Expected", bound=Reply)


def encode(order: Order) -> bytes:
    try:
        return messages.framed(order)
    except (OverflowError, RecursionError, TypeError, UnicodeError) as error:
        raise FerruleError(f"a value cannot be sent to the engine: {describe(error)}") from None


class EngineProcess:
    """A fresh interpreter at the other end of a socket pair, which has no address to connect to.

    Until `attach`, calls wait for the process. After it, none does.
    """

    def __init__(self, config: EngineConfig) -> None:
        level = logging.getLogger("ferrule").getEffectiveLevel()
        start = encode(messages.Start(_with_names_for_classes(config), level))
        self._unsent = bytearray()
        self._frames: messages.Frames[Reply] = messages.Frames(Reply)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._awaits_room = False
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-Pm", "ferrule.process.child", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent
            )
        self.send(start)

    def attach(self, on_readable: Callable[[], None]) -> bool:
        """To the running loop, in place of any earlier one. Returns whether that was new."""
        if (loop := asyncio.get_running_loop()) is self._loop:
            return False
        self._detach()
        self._loop = loop
        self._socket.setblocking(False)
        loop.add_reader(self._socket.fileno(), on_readable)
        self.send(b"")
        return True

    def send(self, frames: bytes) -> None:
        unsent = self._unsent
        unsent += frames
        try:
            while unsent:
                del unsent[: self._socket.send(unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            unsent.clear()  # `receive` will say why
        if self._loop and self._awaits_room != bool(unsent):
            self._awaits_room = bool(unsent)
            if unsent:
                self._loop.add_writer(self._socket.fileno(), self.send, b"")
            else:
                self._loop.remove_writer(self._socket.fileno())

    def receive(self) -> Reply | None:
        """The next reply, if it is whole. Later ones stay in the socket, and keep it readable."""
        while (reply := next(iter(self._frames), None)) is None:
            try:
                data = self._socket.recv(self._frames.wanted)
            except BlockingIOError:
                return None
            except ConnectionError:
                data = b""
            if not data:
                raise EngineDeadError(f"the engine's process {self._fate()}")
            self._frames.feed(data)
        if isinstance(reply, messages.Failed):
            if reply.is_users and not self._loop:
                raise reply.error()
            raise EngineDeadError(f"the engine failed with {reply.cause}")
        return reply

    def expect(self, kind: type[Expected]) -> Expected:
        reply = self.receive()
        assert isinstance(reply, kind), reply
        return reply

    def stop(self) -> None:
        """The process has nothing to save, so it is killed, with any children of its own."""
        self._detach()
        self._socket.close()
        if self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can hold it for long
            self._child.communicate(timeout=5)

    def _detach(self) -> None:
        if self._loop and not self._loop.is_closed():
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
        self._loop, self._awaits_room = None, False

    def _fate(self) -> str:
        try:
            status = self._child.wait(2)
        except subprocess.TimeoutExpired:
            return "closed its channel"
        if status >= 0:
            return f"exited with status {status}"
        hint = " (is the host out of memory?)" if status == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-status).name}{hint}"


def _with_names_for_classes(config: EngineConfig) -> EngineConfig:
    names = []
    for given in config.logits_processors or ():
        if isinstance(given, type):
            name = f"{given.__module__}:{given.__qualname__}"
            if given.__module__ == "__main__" or "<" in name:
                raise FerruleError(
                    f"the engine's process cannot import the logits processor {name}: define it "
                    "at the top of a module other than the script"
                )
            given = name
        names.append(given)
    return msgspec.structs.replace(config, logits_processors=names)
