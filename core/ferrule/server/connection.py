"""uvicorn's HTTP connection, with the bounds that it lacks."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**16

# Java's client offers HTTP/2 like this, and httptools would then pass over the request's body.
_OFFER = re.compile(rb"\r\nupgrade: ?h2c(?=\r\n)", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    _in_head = True
    _head_bytes = 0
    """Received since the parser last let anything out."""
    _backlog = 0
    """Of unsent bytes, at the last look."""
    _unread_seconds = _idle_seconds = 0

    def data_received(self, data: bytes) -> None:
        if self._in_head and (end := data.find(b"\r\n\r\n") + 2) > 1:
            data = _OFFER.sub(b"", data[:end]) + data[end:]
        if self.timeout_keep_alive_task:
            self._idle_seconds = 0
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than {MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._in_head, self._head_bytes, self._idle_seconds = False, 0, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_head, self._head_bytes = True, 0
        super().on_message_complete()

    def cut_if_stalled(self, patience: float) -> None:
        """Call it once a second. A client stalls by not reading, or by not ending its headers."""
        before, self._backlog = self._backlog, self.transport.get_write_buffer_size()
        self._unread_seconds = self._unread_seconds + 1 if 0 < before <= self._backlog else 0
        is_in_use = self._backlog or (self.cycle and not self.cycle.response_complete)
        self._idle_seconds = 0 if is_in_use else self._idle_seconds + 1
        # Between requests, the timer for keeping alive is the only limit.
        is_late = self._idle_seconds > patience and not self.timeout_keep_alive_task
        if is_late or self._unread_seconds >= patience:
            self.transport.abort()
