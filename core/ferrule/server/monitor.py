"""Follows requests through the engine, for metrics and traces."""

import contextlib
import itertools
import operator
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from ferrule.errors import EngineDeadError, FerruleError, describe
from ferrule.frontend.generation import Completion, Generation
from ferrule.process.messages import Report
from ferrule.protocol import Limits
from ferrule.server.answer import Answer
from ferrule.server.config import ServiceConfig
from ferrule.server.metrics import Metrics
from ferrule.server.timeline import Timeline

if TYPE_CHECKING:
    from ferrule.server.traces import Traces

_has_ended = operator.attrgetter("finish")


class Monitor:
    """A step costs Python work only for the requests that join or leave the run of tokens."""

    def __init__(self, config: ServiceConfig, model_name: str) -> None:
        self._metrics = Metrics(model_name)
        self._traces = _traces(config.otlp_traces_endpoint) if config.otlp_traces_endpoint else None
        self._open: dict[int, Timeline] = {}
        self._steady: set[int] = set()
        """Those of the open requests that had a token in the last step."""
        self._with_stops: dict[Completion, None] = {}
        """Those that a stop string may end, while the engine goes on for a step or two."""
        self._last_ids: list[int] = []
        self._num_steps, self._stepped_at = 0, 0.0

    def started(self, limits: Limits) -> None:
        """Hears of the engine's sizes, before any request."""
        self._metrics.fit(limits)

    def stepped(self, report: Report) -> None:
        """Hears of each step, before its tokens are handed out."""
        metrics, output, now = self._metrics, report.output, time.monotonic()
        metrics.load = report.load
        if not output:
            return
        for completion in list(filter(_has_ended, self._with_stops)):
            self._forget(completion)
        for request_id, count in output.num_cached_tokens.items():
            if (timeline := self._open.get(request_id)) and not timeline.scheduled:
                timeline.scheduled, timeline.num_cached_tokens = output.launched_at, count
                metrics.cache_queries += len(timeline.request.prompt)
                metrics.cache_hits += count

        num_joined = 0
        if output.request_ids != self._last_ids:
            self._last_ids = output.request_ids
            for request_id in self._steady.symmetric_difference(output.request_ids):
                if request_id in self._steady:
                    self._pause(request_id)
                elif request_id in self._open:
                    self._join(request_id, now)
                    num_joined += 1
        metrics.gap.observe(now - self._stepped_at, len(self._steady) - num_joined)
        metrics.generation_tokens += len(self._steady)
        self._num_steps, self._stepped_at = self._num_steps + 1, now

    @contextlib.contextmanager
    def watching(
        self, answer: Answer, arrived: float, headers: Mapping[str, str]
    ) -> Iterator[None]:
        """From just before the engine gets the requests, until they have ended and been sent."""
        now, ticket = time.monotonic(), answer.ticket
        prompts = [self._follow(generation, arrived, now) for generation in ticket.generations]
        try:
            yield
        finally:
            has_died = isinstance(ticket.failure, EngineDeadError)
            for generation, samples in zip(ticket.generations, prompts, strict=True):
                for completion, timeline in zip(generation.completions, samples, strict=True):
                    self._end(completion, timeline, has_died)
                self._metrics.n.observe(len(samples))
                self._metrics.longest_output.observe(max(each.num_tokens for each in samples))
            if self._traces:
                self._traces.record(answer, list(itertools.chain(*prompts)), headers)

    def refused(self, status: int) -> None:
        self._metrics.refusals[status] += 1

    def exposition(self, accept: str) -> tuple[bytes, str]:
        """The body of /metrics, and its content type."""
        return self._metrics.exposition(accept)

    def close(self) -> None:
        if self._traces:
            self._traces.close()

    def _follow(self, generation: Generation, arrived: float, now: float) -> list[Timeline]:
        samples = [Timeline(request, arrived, now) for request in generation.requests]
        for timeline in samples:
            self._open[timeline.request.id] = timeline
        if samples[0].request.params.stop:
            self._with_stops.update(dict.fromkeys(generation.completions))
        return samples

    def _join(self, request_id: int, now: float) -> None:
        metrics, timeline = self._metrics, self._open[request_id]
        self._steady.add(request_id)
        timeline.run_began = self._num_steps
        if timeline.first_token:
            metrics.gap.observe(now - timeline.last_token)
        else:
            timeline.first_token = now
            metrics.first_token.observe(now - timeline.arrived)
            metrics.prompt_tokens += len(timeline.request.prompt)
            metrics.cached_tokens += timeline.num_cached_tokens

    def _pause(self, request_id: int) -> None:
        timeline = self._open[request_id]
        self._steady.remove(request_id)
        timeline.num_tokens += self._num_steps - timeline.run_began
        timeline.last_token = self._stepped_at

    def _forget(self, completion: Completion) -> None:
        """Tokens that still come for it do not count."""
        if (request_id := completion.request.id) in self._steady:
            self._pause(request_id)
        self._open.pop(request_id, None)
        self._with_stops.pop(completion, None)

    def _end(self, completion: Completion, timeline: Timeline, has_died: bool) -> None:
        self._forget(completion)
        reason = completion.finish.reason if completion.finish else "error"
        timeline.reason = "error" if has_died and reason == "abort" else reason
        timeline.ended = timeline.last_token if reason in ("stop", "length") else time.monotonic()

        metrics, length = self._metrics, len(timeline.request.prompt)
        metrics.endings[timeline.reason] += 1
        metrics.whole.observe(timeline.ended - timeline.arrived)
        metrics.queue.observe((timeline.scheduled or timeline.ended) - timeline.queued)
        metrics.prompt_length.observe(length)
        metrics.output_length.observe(timeline.num_tokens)
        metrics.max_tokens.observe(timeline.max_tokens)
        if timeline.first_token:
            decoding = timeline.last_token - timeline.first_token
            metrics.computed_length.observe(length - timeline.num_cached_tokens)
            metrics.prefill.observe(timeline.first_token - timeline.scheduled)
            metrics.decode.observe(decoding)
            metrics.inference.observe(timeline.last_token - timeline.scheduled)
            metrics.mean_gap.observe(decoding / max(timeline.num_tokens - 1, 1))


def _traces(endpoint: str) -> "Traces":
    try:
        from ferrule.server.traces import Traces

        return Traces(endpoint)
    except ImportError as error:
        raise FerruleError(
            "otlp_traces_endpoint needs OpenTelemetry: pip install 'ferrule[otel]' "
            f"({describe(error)})",
            "otlp_traces_endpoint",
        ) from None
