"""Follows requests through the engine, for metrics and traces."""

import contextlib
from collections.abc import Iterator, Mapping

from ferrule.process.messages import Report
from ferrule.server.answer import Answer
from ferrule.server.config import ServiceConfig


class Monitor:
    def __init__(self, config: ServiceConfig, model_name: str) -> None:
        pass

    def stepped(self, report: Report) -> None:
        """Hears of each step, before its tokens are handed out."""

    @contextlib.contextmanager
    def watching(
        self, answer: Answer, arrived: float, headers: Mapping[str, str]
    ) -> Iterator[None]:
        """From just before the engine gets the requests, until they have ended and been sent."""
        yield

    def exposition(self, accept: str) -> tuple[bytes, str]:
        """The body of /metrics, and its content type."""
        return b"", "text/plain"

    def close(self) -> None:
        pass
