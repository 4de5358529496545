"""An OpenTelemetry span for each request. It needs the extra `ferrule[otel]`."""

import logging
import os
import threading
import time
from collections.abc import Mapping

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ferrule import __version__
from ferrule.errors import FerruleError
from ferrule.server.answer import Answer
from ferrule.server.timeline import Timeline

logger = logging.getLogger(__name__)

_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_FLUSH_SECONDS = 3


class Traces:
    """It has a provider of its own, whose thread encodes and sends the spans."""

    def __init__(self, endpoint: str) -> None:
        exporter, resource = _exporter(endpoint), Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "ferrule"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("ferrule", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def record(self, answer: Answer, samples: list[Timeline], headers: Mapping[str, str]) -> None:
        """Of a request that has ended. An error's message stays out, as it may quote a prompt."""
        arrived, ended = samples[0].arrived, max(each.ended for each in samples)
        epoch = time.time() - time.monotonic()
        span = self._tracer.start_span(
            "llm_request",
            self._propagator.extract(headers, Context()),
            SpanKind.SERVER,
            start_time=int((epoch + arrived) * 1e9),
        )
        if span.is_recording():
            span.set_attributes({**_facts(answer, samples), **_latencies(samples, ended)})
            if any(each.reason == "error" for each in samples):
                span.set_status(StatusCode.ERROR)
        span.end(int((epoch + ended) * 1e9))

    def close(self) -> None:
        """Sends what is left, or gives up after a few seconds."""
        flush = threading.Thread(target=self._provider.shutdown, name="ferrule-traces", daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)
        if flush.is_alive():
            logger.warning("The last traces are lost, as their collector does not answer.")


def _exporter(endpoint: str) -> SpanExporter:
    match os.environ.get(_PROTOCOL) or "grpc":
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

            return grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"))
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

            return http.OTLPSpanExporter(endpoint)
        case other:
            raise FerruleError(f"{_PROTOCOL} must be grpc or http/protobuf, not {other!r}")


def _facts(answer: Answer, samples: list[Timeline]) -> dict[str, str | float | list[str]]:
    params = samples[0].request.params
    return {
        "gen_ai.request.id": answer.id,
        "gen_ai.request.n": params.n,
        "gen_ai.request.max_tokens": max(each.max_tokens for each in samples),
        "gen_ai.request.temperature": params.temperature,
        "gen_ai.request.top_p": params.top_p,
        "gen_ai.response.model": answer.model,
        "gen_ai.response.finish_reasons": [each.reason for each in samples],
        "gen_ai.usage.prompt_tokens": answer.usage.prompt_tokens,
        "gen_ai.usage.completion_tokens": sum(each.num_tokens for each in samples),
    }


def _latencies(samples: list[Timeline], ended: float) -> dict[str, float]:
    """A phase begins with the first sample to reach it. One that never came is left out."""
    arrived, queued = samples[0].arrived, samples[0].queued
    scheduled = min((each.scheduled for each in samples if each.scheduled), default=ended)
    seconds = {"e2e": ended - arrived, "time_in_queue": scheduled - queued}
    if first := min((each.first_token for each in samples if each.first_token), default=0):
        last = max(each.last_token for each in samples)
        seconds |= {
            "time_to_first_token": first - arrived,
            "time_in_model_prefill": first - scheduled,
            "time_in_model_decode": last - first,
            "time_in_model_inference": last - scheduled,
        }
    return {f"gen_ai.latency.{name}": value for name, value in seconds.items()}
