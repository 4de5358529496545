"""The child's end of the socket."""

import select
import socket
from collections.abc import Iterator

from ferrule.process import messages
from ferrule.process.messages import Order, Reply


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
