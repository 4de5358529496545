"""`ferrule bench serve` and its load generator, against a server that follows a script."""

import asyncio
import contextlib
import gc
import json
import shlex
import socket
import ssl
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

import pytest
import trustme
from typer.testing import CliRunner

from ferrule.cli import app
from ferrule.cli.bench import traffic
from ferrule.cli.bench.client import Outcome, load, summarise
from ferrule.cli.bench.client.connection import Reply
from ferrule.cli.bench.client.outcome import read
from ferrule.errors import FerruleError

DONE = b"data: [DONE]\n\n"
HANG_UP = None


def event(**fields):
    return b"data: %s\n\n" % json.dumps(fields, ensure_ascii=False).encode()


def text(words, finish=None):
    return event(choices=[{"text": words, "finish_reason": finish}])


def delta(finish=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish}])


USAGE = event(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 5})
ANSWER = [text("one two three"), text(" fünf"), text(".", "length"), USAGE, DONE]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.reply(self.server.models)

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.path, self.headers, self.client_address))
        self.server.bodies.append(self.body)
        self.reply(self.server.script(self.body))

    def reply(self, script):
        """Raw bytes, a status and its JSON, or the pieces of a stream."""
        if isinstance(script, bytes):
            self.wfile.write(script)
            self.close_connection = True
            return
        if isinstance(script, tuple):
            body = json.dumps(script[1]).encode()
            head = b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n" % (script[0], len(body))
            self.wfile.write(head + body)
            return
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for piece in script:
            if piece is HANG_UP:
                self.close_connection = True
                return
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.models = 200, {"data": [{"id": "org/first"}, {"id": "second"}]}
        self.script = lambda body: ANSWER
        self.requests, self.bodies = [], []

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, address)


@contextlib.contextmanager
def serving(tls=None):
    with Server(tls) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)


def ferrule(line, status=0):
    result = CliRunner().invoke(app, shlex.split(f"bench serve {line}"), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def bench(server, line="", status=0):
    return ferrule(f"--base-url {server.url} --num-prompts 4 --input-len 8 {line}", status)


def figures(server, line="", status=0):
    bench(server, f"{line} --output-json out.json", status)
    return json.loads(Path("out.json").read_text())


def timed(*pieces):
    """The outcome of a stream whose pieces arrive at 1, 2, 3 seconds and so on."""
    times = list(range(1, len(pieces) + 1))
    return read(Reply(start=0, end=len(pieces), status=200, times=times, pieces=list(pieces)))


def test_a_vllm_command_line_works(server, tmp_path):
    result = ferrule(
        f"--backend vllm --host 127.0.0.1 --port {server.server_port} --model org/m "
        "--served-model-name alias --endpoint /v1/completions --dataset-name random "
        "--random-input-len 12 --random_output_len 5 --random-prefix-len 3 --num-prompts 6 "
        "--request-rate 500 --burstiness 0.5 --max-concurrency 2 --ignore-eos --seed 3 "
        """--temperature 0 --top-p 0.9 --top-k 5 --extra-body '{"top_k": 7}' """
        "--percentile-metrics ttft,e2el --metric-percentiles 50,99.9 --metadata tp=1 gpu=a "
        "--save-result --result-dir new/results --disable-tqdm --trust-remote-code"
    )
    prompts = [body.pop("prompt") for body in server.bodies]
    sent = {"model": "alias", "max_tokens": 5, "ignore_eos": True, "stream": True}
    sent |= {"stream_options": {"include_usage": True}, "temperature": 0, "top_p": 0.9, "top_k": 7}
    assert server.bodies == [sent] * 6
    assert {len(prompt) for prompt in prompts} == {15}
    assert len({tuple(p[:3]) for p in prompts}) == 1 and len(set(map(tuple, prompts))) == 6

    (file,) = (tmp_path / "new/results").glob("vllm-500.0qps-concurrency2-m-*.json")
    saved = json.loads(file.read_text())
    counts = {"completed": 6, "failed": 0, "total_input_tokens": 42, "total_output_tokens": 30}
    assert saved.items() >= (counts | {"total_events": 18, "model_id": "org/m", "gpu": "a"}).items()
    assert {key for key in saved if key.endswith("_ms")} == {
        f"{figure}_{metric}_ms"
        for figure in ("mean", "median", "std", "p50", "p99.9")
        for metric in ("ttft", "e2el")
    }
    rows = [" ".join(row.split()) for row in result.stdout.splitlines()]
    assert {"Successful requests 6", "Latency (ms) mean median p50 p99.9"} <= set(rows)


def test_chat_sends_text_to_the_first_model(server, tmp_path):
    answer = [delta(role="assistant", content=""), delta(content="a"), delta("stop"), USAGE, DONE]
    server.script = lambda body: answer
    bench(server, f"--backend openai-chat --base-url {server.url}/v1/ --no-ignore-eos")
    body = server.bodies[0]
    assert server.requests[0][0] == "/v1/chat/completions"
    assert body["model"] == "org/first" and body["max_completion_tokens"] == 128
    assert len(body["messages"][0]["content"].split()) == 8 and "ignore_eos" not in body
    assert not list(tmp_path.iterdir())


def test_a_tokenizer_gives_text_of_the_right_length(server, tiny):
    from transformers import AutoTokenizer

    bench(server, f"--tokenizer {tiny}")
    encode = AutoTokenizer.from_pretrained(tiny).encode
    assert {len(encode(b["prompt"], add_special_tokens=False)) for b in server.bodies} == {8}


def test_headers_and_the_key_are_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret\n")
    bench(server, "--header A=1 B=x=y --header C=3")
    headers = server.requests[-1][1]
    assert [headers[name] for name in "ABC"] == ["1", "x=y", "3"]
    assert headers["authorization"] == "Bearer secret"
    bench(server, "--header authorization=mine")
    assert server.requests[-1][1].get_all("authorization") == ["mine"]


def test_warm_ups_do_not_count_and_change_no_prompt(server):
    bench(server, "--max-concurrency 1")
    assert figures(server, "--max-concurrency 1 --num-warmups 2")["completed"] == 4
    plain, warmups, measured = server.bodies[:4], server.bodies[4:6], server.bodies[6:]
    assert plain == measured and not any(body in measured for body in warmups)


def test_lengths_vary_within_the_ratio(server):
    bench(server, "--num-prompts 60 --max-concurrency 2 --output-len 4 --random-range-ratio 0.25")
    assert {len(body["prompt"]) for body in server.bodies} == {6, 7, 8, 9, 10}
    assert {body["max_tokens"] for body in server.bodies} == {3, 4, 5}


def test_concurrency_is_reached_and_kept_on_the_same_connections(server):
    together = threading.Barrier(3, timeout=30)

    def script(body):
        together.wait()
        return ANSWER

    server.script = script
    assert figures(server, "--num-prompts 12 --max-concurrency 3")["max_concurrent_requests"] == 3
    assert len({address for _, _, address in server.requests}) == 3


def test_https_checks_the_certificate(monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with serving(tls) as server:
        assert "SSL_CERT_FILE" in bench(server, status=1).stderr
        bench(server, "--insecure")
        authority.cert_pem.write_to_path(tmp_path / "authority.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert figures(server)["total_output_tokens"] == 20


def dribble(stream):
    for start in range(0, len(stream), 7):
        time.sleep(0.001)
        yield stream[start : start + 7]


@pytest.mark.parametrize(
    "script",
    [
        lambda: [b"".join(ANSWER)],
        lambda: dribble(b"".join(ANSWER).replace(b"\n", b"\r\n")),
        lambda: [b"\xef\xbb\xbf" + b"".join(ANSWER).replace(b"\n", b"\r")],
        lambda: [b": ping\n\nid: 1\n: ping\n" + each.replace(b": ", b":", 1) for each in ANSWER],
        lambda: [each.replace(b'": [', b'":\ndata: [') for each in ANSWER],
        lambda: ANSWER[:-1],
        lambda: b"HTTP/1.0 200 OK\r\n\r\n" + b"".join(ANSWER),
        lambda: b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\n\r\n" + b"".join(ANSWER),
    ],
    ids=["one read", "split", "cr", "comments", "two lines", "no done", "closed", "interim"],
)
def test_any_framing_gives_the_same_counts(server, script):
    server.script = lambda body: script()
    result = figures(server, "--max-concurrency 2")
    counts = [result[key] for key in ("completed", "total_events", "total_output_tokens")]
    assert counts == [4, 12, 20]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ((400, {"error": {"message": "too\nlong \x1b[2J"}}), "HTTP 400: too long [2J"),
        ((404, {"detail": "Not Found"}), "HTTP 404: Not Found"),
        ((401, {"error": "Unauthorized"}), "OPENAI_API_KEY"),
        ((200, {"choices": []}), "streamed no output"),
        ([text("a"), event(error={"message": "engine died"}), DONE], "an error: engine died"),
        ([text("a"), event(object="error", message="full"), HANG_UP], "an error: full"),
        ([text("a"), b"event: error\ndata: busy\n\n"], "an error: busy"),
        ([text("a", "abort"), USAGE, DONE], "finish_reason 'abort'"),
        ([text("a"), USAGE], "neither a finish_reason nor [DONE]"),
        ([text("a", "length"), HANG_UP], "closed before the reply ended"),
        ([text("a"), b"data: {\xff\n\n", DONE], "not a completion chunk"),
        ([delta(role="assistant"), DONE], "streamed no output"),
        (b"", "closed before the reply ended"),
        (b"hello\r\n", "not HTTP"),
    ],
)
def test_a_failure_is_counted_with_its_cause(server, script, cause):
    server.script = lambda body: script if len(server.bodies) % 2 else ANSWER
    result = bench(server, "--max-concurrency 1", status=1)
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: 2 failed: ") and cause in line
    rows = {" ".join(row.split()) for row in result.stdout.splitlines()}
    assert {"Successful requests 2", "Failed requests 2", "Output tokens 10"} <= rows


def test_only_the_first_causes_are_shown(server):
    server.script = lambda body: (500, f"cause {len(server.bodies)}")
    lines = bench(server, "--num-prompts 9 --max-concurrency 1", status=1).stderr.splitlines()
    assert lines[4:] == ["error: 1 failed: HTTP 500: cause 5", "error: 4 failed for other causes"]


def test_tokens_are_not_guessed_without_usage(server):
    server.script = lambda body: [text("a"), text("b"), DONE]
    result = figures(server)
    assert result["total_events"] == 8
    assert result["output_throughput"] is result["mean_tpot_ms"] is None
    assert "usage" in bench(server).stderr


def test_a_refusal_before_the_run_stops_it(server):
    server.script = lambda body: (404, {"message": "no such model"})
    assert "HTTP 404: no such model" in bench(server, "--num-warmups 1", status=1).stderr
    for server.models in (200, {"data": []}), (200, "hello"), (403, "no"):
        assert "pass --model" in bench(server, status=1).stderr
    assert len(server.bodies) == 1


@pytest.mark.parametrize("line", ["", "--model m"])
def test_an_unreachable_server_is_one_error(line):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = ferrule(f"--port {deaf.getsockname()[1]} --num-prompts 2 {line}", status=1)
    assert result.stderr.startswith("error: cannot reach http://127.0.0.1:") and not result.stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--dataset-name sharegpt --dataset-path a.json", "no dataset 'sharegpt'"),
        ("--dataset-path a.json", "no dataset 'a.json'"),
        ("--random-range-ratio 1", "--random-range-ratio"),
        ("--request-rate 0", "--request-rate"),
        ("--burstiness nan", "--burstiness"),
        ("--extra-body [1]", "JSON object"),
        ("--percentile-metrics ttft,speed", "no metric 'speed'"),
        ("--metric-percentiles 50,101", "--metric-percentiles"),
        ("--header secret", "NAME=VALUE"),
        ("--header 'a b=secret'", "bad name"),
        ("--header 'a=secret\nb: c'", "line break"),
        ("--endpoint /v1/chat/completions", "--backend openai-chat"),
        ("--base-url nowhere", "not a URL"),
        ("--tokenizer .", "leave out --tokenizer"),
    ],
)
def test_a_bad_flag_is_refused_before_any_request(server, line, cause):
    message = bench(server, line, status=1).stderr
    assert cause in message and "secret" not in message and not server.bodies


def test_help_imports_no_network_library():
    command = [sys.executable, "-X", "importtime", "-m", "ferrule", "bench", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.split()[-1] for row in result.stderr.splitlines()}
    assert "--max-concurrency" in result.stdout
    assert not {"torch", "transformers", "numpy", "uvloop", "httptools"} & imported


def test_load_keeps_the_order_and_waits_for_arrivals(server):
    server.script = lambda body: ANSWER if body["ok"] else (400, "no")
    start = time.perf_counter()
    outcomes = asyncio.run(load(server.url, [{"ok": 0}, {"ok": 1}], arrivals=[0, 0.1]))
    assert [outcome.error for outcome in outcomes] == ["HTTP 400: no", None]
    assert outcomes[1].start > start + 0.09 and gc.isenabled()
    with pytest.raises(FerruleError, match="as many arrivals"):
        asyncio.run(load(server.url, [{}], arrivals=[]))


def test_a_silent_server_times_out(server):
    released = threading.Event()
    server.script = lambda body: released.wait(30) and ANSWER
    (outcome,) = asyncio.run(load(server.url, [{}], timeout=0.05))
    released.set()
    assert outcome.error == "the reply did not end within 0.05 s"


def test_an_event_arrives_with_its_last_piece():
    assert timed(text("a")[:9], text("a")[9:] + text("b"), text("c"), DONE).events == [2, 2, 3]


def test_only_events_with_output_are_timed():
    role = delta(role="assistant", content="")
    thought, unprintable = delta(reasoning="a"), delta(content="")
    assert timed(role, thought, unprintable, delta("stop"), USAGE, DONE).events == [2, 3]
    assert timed(delta(role="assistant", content="a"), DONE).events == [1]
    assert timed(role, delta("length", content=""), DONE).events == [2]


def test_the_figures_of_fixed_times():
    outcomes = [
        Outcome(10.0, 10.5, [10.1, 10.2, 10.5], input_tokens=10, output_tokens=5),
        Outcome(10.0, 11.0, [10.2, 10.8], input_tokens=20, output_tokens=3),
        Outcome(11.0, 11.6, [11.6], input_tokens=30, output_tokens=1),
        Outcome(10.0, 12.0, [11.9], input_tokens=99, output_tokens=99, error="cut short"),
    ]
    expected = {
        "duration": 2,
        "completed": 3,
        "failed": 1,
        "max_concurrent_requests": 2,
        "request_throughput": 1.5,
        "output_throughput": 4.5,
        "event_throughput": 3,
        "total_input_tokens": 60,
        "total_token_throughput": 34.5,
        "mean_ttft_ms": 300,
        "median_ttft_ms": 200,
        "p25_ttft_ms": 150,
        "p90_ttft_ms": 520,
        "mean_tpot_ms": 250,
        "std_tpot_ms": 150,
        "p90_tpot_ms": 370,
        "median_itl_ms": 300,
        "p90_itl_ms": 540,
        "mean_e2el_ms": 700,
    }
    result = summarise(outcomes, percentiles=[25, 90])
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert summarise(outcomes, 3)["request_throughput"] == 1
    assert summarise([])["p99_ttft_ms"] is None


def test_arrivals_keep_the_rate_at_any_burstiness():
    def longest_gap(burstiness):
        times = traffic.arrivals(200, 10, burstiness, seed=0)
        assert times == sorted(times) and times[-1] == pytest.approx(20)
        return max(after - before for before, after in pairwise(times))

    assert longest_gap(0.1) > longest_gap(1) > longest_gap(float("inf")) == pytest.approx(0.1)
