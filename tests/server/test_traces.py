"""Spans, as a collector on the loopback interface receives them."""

import contextlib
import http.server
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from ferrule.errors import FerruleError
from ferrule.server.config import ServiceConfig
from ferrule.server.monitor import Monitor
from tests.support.puppet import say
from tests.support.serving import MODEL, PUPPET, Server

PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
TRACE, PARENT = "ab" * 16, "cd" * 8


@contextlib.contextmanager
def grpc_collector(exports):
    class Collector(services.TraceServiceServicer):
        def Export(self, request, context):  # noqa: N802
            exports.append(request)
            return messages.ExportTraceServiceResponse()

    with ThreadPoolExecutor(1) as threads:
        collector = grpc.server(threads)
        services.add_TraceServiceServicer_to_server(Collector(), collector)
        port = collector.add_insecure_port("127.0.0.1:0")
        collector.start()
        try:
            yield f"grpc://127.0.0.1:{port}"
        finally:
            collector.stop(None).wait()


@contextlib.contextmanager
def http_collector(exports):
    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            exports.append(messages.ExportTraceServiceRequest.FromString(content))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{collector.server_port}/v1/traces"
        finally:
            collector.shutdown()


def attributes(span):
    values = {each.key.removeprefix("gen_ai."): each.value for each in span.attributes}
    return {name: getattr(value, value.WhichOneof("value")) for name, value in values.items()}


@pytest.fixture(scope="module", params=["grpc", "http/protobuf"])
def traced(request, assistant):
    """The spans of a server's whole life by request id, and the usage of the one named "good"."""
    exports, collector = [], grpc_collector if request.param == "grpc" else http_collector
    env = {PROTOCOL: request.param, "OTEL_BSP_SCHEDULE_DELAY": "600000", "no_proxy": "127.0.0.1"}
    with (
        collector(exports) as endpoint,
        Server(assistant, *PUPPET, "--otlp-traces-endpoint", endpoint, env=env) as server,
    ):

        def complete(name, text, parent, **body):
            headers = {"X-Request-Id": name, "traceparent": parent}
            body["prompt"] = f"secret {say(text)}"
            return server.http.post("/v1/completions", json=body, headers=headers).json()

        options = {"n": 2, "max_tokens": 50, "temperature": 0.5, "top_p": 0.75}
        usage = complete("good", "secret", f"00-{TRACE}-{PARENT}-01", **options)["usage"]
        complete("unsampled", "a", f"00-{TRACE}-{PARENT}-00")
        complete("failed", "<fail>", "nonsense")
        server.process.terminate()
        assert server.process.wait(30) == 0 and "Traceback" not in server.log
    assert not any(b"secret" in export.SerializeToString() for export in exports)
    scopes = [scope for e in exports for each in e.resource_spans for scope in each.scope_spans]
    spans = [span for scope in scopes for span in scope.spans]
    assert len(spans) == 2
    return {attributes(span)["request.id"]: span for span in spans}, usage


def test_a_span_continues_the_callers_trace(traced):
    span = traced[0]["good"]
    assert (span.name, span.kind) == ("llm_request", span.SPAN_KIND_SERVER)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)


def test_a_span_has_the_settings_the_usage_and_the_phases(traced):
    spans, usage = traced
    span, found = spans["good"], attributes(spans["good"])
    settings = [found[f"request.{name}"] for name in ("n", "max_tokens", "temperature", "top_p")]
    assert (settings, found["response.model"]) == ([2, 50, 0.5, 0.75], MODEL)
    for name in "prompt_tokens", "completion_tokens":
        assert found[f"usage.{name}"] == usage[name]
    whole, first = found["latency.e2e"], found["latency.time_to_first_token"]
    assert whole == pytest.approx(first + found["latency.time_in_model_decode"])
    assert first > found["latency.time_in_queue"] + found["latency.time_in_model_prefill"] > 0
    length = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert length == pytest.approx(whole, abs=1e-4)


def test_a_failure_is_marked_and_a_bad_traceparent_starts_a_new_trace(traced):
    span = traced[0]["failed"]
    assert span.status.code == span.status.STATUS_CODE_ERROR and not span.parent_span_id
    assert "gen_ai.latency.time_to_first_token" not in {each.key for each in span.attributes}


def test_a_silent_collector_holds_up_neither_answers_nor_the_exit(assistant):
    env = {"OTEL_BSP_SCHEDULE_DELAY": "1", "OTEL_EXPORTER_OTLP_TRACES_TIMEOUT": "3600"}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = "--otlp-traces-endpoint", f"127.0.0.1:{silent.getsockname()[1]}"
        with Server(assistant, *flags, env=env | {"no_proxy": "127.0.0.1"}) as server:
            for _ in range(3):
                assert server.http.post("/v1/completions", json={"prompt": "a"}).is_success
            server.process.terminate()
            assert server.process.wait(30) == 0 and "traces are lost" in server.log


def test_an_unknown_protocol_is_refused_at_the_start(monkeypatch):
    monkeypatch.setenv(PROTOCOL, "http/json")
    with pytest.raises(FerruleError, match=f"{PROTOCOL} must be grpc or http/protobuf"):
        Monitor(ServiceConfig(otlp_traces_endpoint="unused"), MODEL)


def test_only_the_flag_needs_the_extra():
    program = """
import sys
sys.modules["opentelemetry"] = None
from ferrule.server.config import ServiceConfig
from ferrule.server.monitor import Monitor
Monitor(ServiceConfig(), "m").close()
print("started")
Monitor(ServiceConfig(otlp_traces_endpoint="unused"), "m")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "started\n"
    assert "FerruleError" in done.stderr and "pip install 'ferrule[otel]'" in done.stderr
