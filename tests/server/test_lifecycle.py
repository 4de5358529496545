"""Clients that lag or leave, signals, and an engine that dies."""

import contextlib
import http.client
import itertools
import json
import pickle
import signal
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from ferrule.process import messages
from tests.support.puppet import say
from tests.support.serving import GENERATING, PUPPET, Server, body_for, error_of, until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
LONG = 3000
"""Tokens that take a minute."""


def slow(path, num_tokens=LONG, **more):
    return body_for(path, "<slow>" + say("x" * num_tokens), num_tokens + 1, **more)


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def events_in(content):
    lines = content.split(b"\n")
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def generated(server):
    return server.metrics()["generation_tokens_total"]


def has_ended(process):
    """An orphan stays a zombie where the first process reaps none, as in many containers."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_healthy(server):
    try:
        return server.http.get("/health").status_code == 200
    except httpx.TransportError:
        return False


def three_samples(text, **more):
    """The prompt's scores come first, and are more than a connection's buffers hold."""
    options = {"n": 3, "seed": 1, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
    return body_for(COMPLETIONS, "x" * 2000 + text, 2000, prompt_logprobs=20, **options, **more)


def test_f15_a_slow_reader_gets_every_token_of_each_choice_in_fewer_deltas(server):
    body = three_samples("", stop_token_ids=[40, 50, 60, 70])
    expected = server.http.post(COMPLETIONS, json=body).json()["choices"]
    lengths = [len(choice["token_ids"]) for choice in expected]
    assert len(set(lengths)) == 3

    before = generated(server)
    with server.post_by_hand(COMPLETIONS, body | {"stream": True}) as connection:
        until(lambda: generated(server) >= before + sum(lengths))
        events = events_in(response_on(connection).read())
    assert len(events) < sum(lengths) / 2
    for whole in expected:
        deltas = [e["choices"][0] for e in events if e["choices"][0]["index"] == whole["index"]]
        assert "".join(delta["text"] for delta in deltas) == whole["text"]
        assert [id_ for delta in deltas for id_ in delta["token_ids"]] == whole["token_ids"]
        scored = [token for delta in deltas for token in delta["logprobs"]["tokens"]]
        assert scored == whole["logprobs"]["tokens"]
        endings = [delta["finish_reason"] for delta in deltas]
        assert endings == [None] * (len(deltas) - 1) + ["stop"]


def test_f15_a_slow_reader_that_leaves_ends_all_three_choices(server):
    before = generated(server)
    with server.post_by_hand(COMPLETIONS, three_samples("<slow>", stream=True)):
        until(lambda: server.load() == (3, 0) and generated(server) > before + 30)
    until(server.is_idle)
    assert generated(server) < before + 2000


@pytest.fixture(scope="module")
def narrow(assistant):
    """It runs one request at a time, behind middleware, and has a long context."""
    flags = "--max-num-seqs", 1, "--middleware", "tests.support.middleware.stamp"
    context = "--hf-overrides", '{"max_position_embeddings": 200000}'
    with Server(assistant, *PUPPET, *flags, *context) as server:
        assert server.http.get("/health").headers["x-stamp"] == "seen"
        yield server
        assert "Traceback" not in server.log


def test_f27_health_answers_and_a_stream_flows_while_5_mb_are_tokenised(narrow):
    huge = body_for(CHAT, "the cat sat on the mat " * 220_000)
    with (
        narrow.http.stream("POST", CHAT, json=slow(CHAT, stream=True)) as stream,
        ThreadPoolExecutor() as threads,
    ):
        events = filter(None, stream.iter_lines())
        next(events)
        refusal = threads.submit(narrow.http.post, CHAT, json=huge)
        times = [time.monotonic()]
        while not refusal.done():
            next(events)
            assert is_healthy(narrow)
            times.append(time.monotonic())
    error = error_of(refusal.result(), 400)
    assert int(error["message"].partition("the prompt has ")[2].partition(" tokens")[0]) > 10**6
    # Had either loop done the work, one pause would be nearly all of the time.
    assert max(b - a for a, b in itertools.pairwise(times)) < (times[-1] - times[0]) / 2
    until(narrow.is_idle)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GENERATING)
def test_f28_leaving_mid_answer_stops_it_and_returns_its_blocks(narrow, path, stream):
    before = generated(narrow)
    with narrow.post_by_hand(path, slow(path, stream=stream)):
        until(lambda: generated(narrow) > before + 2)
        assert narrow.metrics()["kv_cache_usage_perc"] > 0
    at_leaving = generated(narrow)
    until(narrow.is_idle)
    assert generated(narrow) < at_leaving + 100


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GENERATING)
def test_f28_leaving_before_the_first_token_gives_up_the_place_in_the_queue(narrow, path, stream):
    with narrow.post_by_hand(CHAT, slow(CHAT)):
        until(lambda: narrow.load() == (1, 0))
        narrow.post_by_hand(path, slow(path, stream=stream)).close()  # before it is even checked
        with narrow.post_by_hand(path, slow(path, stream=stream)):
            until(lambda: narrow.load() == (1, 1))
        until(lambda: narrow.load() == (1, 0))
    until(narrow.is_idle)


def test_f29_sigterm_refuses_new_work_and_drains_until_the_deadline(assistant):
    with Server(assistant, *PUPPET, "--shutdown-timeout", 6) as server:
        engine = server.engine
        bodies = slow(CHAT, stream=True), slow(CHAT), slow(CHAT, 20, stream=True)
        connections = [server.post_by_hand(CHAT, body) for body in bodies[:2]]
        until(lambda: server.load() == (2, 0))
        connections.append(server.post_by_hand(CHAT, bodies[2]))
        short = response_on(connections[2])
        server.process.terminate()
        engine.terminate()  # as a service manager does

        until(lambda: not is_healthy(server))
        with pytest.raises(httpx.ConnectError):
            server.http.post(CHAT, json=body_for(CHAT, "the cat"))
        choices = [event["choices"][0] for event in events_in(short.read())]
        assert "".join(choice["delta"].get("content", "") for choice in choices) == "x" * 20
        assert choices[-1]["finish_reason"] == "stop"

        assert (
            "shutting down" in events_in(response_on(connections[0]).read())[-1]["error"]["message"]
        )
        assert response_on(connections[1]).status == 503
        assert server.process.wait(30) == 0
        until(lambda: has_ended(engine), 10)
        assert "Traceback" not in server.log
        for connection in connections:
            connection.close()


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL], ids=lambda sent: sent.name)
def test_f29_no_engine_outlives_a_server_that_is_stopped_while_loading(assistant, sent):
    with Server(assistant, wait=False) as server:
        engine = server.engine
        until(lambda: any("libtorch" in each.path for each in engine.memory_maps()), 60)
        server.process.send_signal(sent)
        assert server.process.wait(30) == (0 if sent == signal.SIGTERM else -sent)
        until(lambda: has_ended(engine), 20)
        assert "Listening" not in server.log and "Traceback" not in server.log


def test_f29_not_even_a_hung_engine_outlives_a_killed_server(assistant):
    with Server(assistant, *PUPPET) as server:
        engine = server.engine
        with server.post_by_hand(CHAT, body_for(CHAT, say("xxxx<hang>"), 9, stream=True)):
            until(lambda: generated(server) >= 3)
            server.process.kill()
            until(lambda: has_ended(engine), 10)


def test_f30_a_killed_engine_fails_every_open_request_and_then_the_server(assistant):
    with Server(assistant, *PUPPET) as server, contextlib.ExitStack() as stack:
        connections = {
            (path, stream): stack.enter_context(
                server.post_by_hand(path, slow(path, stream=stream))
            )
            for path in GENERATING
            for stream in (False, True)
        }
        until(lambda: server.load() == (len(connections), 0), 60)
        server.engine.kill()
        for (_, stream), connection in connections.items():
            response = response_on(connection)
            assert response.status == (200 if stream else 503)
            content = response.read()
            assert "killed by SIGKILL" in str(events_in(content)[-1] if stream else content)
        assert not is_healthy(server)
        assert server.process.wait(30) == 1
        assert "error: the engine's process was killed by SIGKILL" in server.log
        assert "Traceback" not in server.log


def test_f30_a_hung_step_fails_its_request_and_then_the_server(assistant):
    with Server(assistant, *PUPPET, "--step-timeout", 3) as server:
        engine = server.engine
        assert server.http.post(CHAT, json=slow(CHAT, 200)).is_success, "many steps are no hang"
        response = server.http.post(CHAT, json=body_for(CHAT, say("x<hang>")))
        assert "hung for over step_timeout=3 s" in error_of(response, 503)["message"]
        assert not is_healthy(server)
        assert server.process.wait(30) == 1
        assert "error: a step has hung" in server.log
        until(lambda: has_ended(engine), 10)


def test_f47_the_engine_has_no_socket_but_its_nameless_channel(server):
    assert server.http.post(CHAT, json=body_for(CHAT, "the cat")).is_success
    engine = server.engine
    assert not engine.net_connections("inet") and not engine.children()
    assert not any(each.laddr for each in engine.net_connections("unix"))
    files = [path.readlink().name for path in Path(f"/proc/{engine.pid}/fd").iterdir()]
    assert sum(name.startswith("socket:") for name in files) == 1


class Note:
    """Unpickling it makes an empty file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_f47_a_pickle_on_the_channel_is_rejected_unread(tmp_path):
    note = tmp_path / "unpickled"
    data = pickle.dumps(Note(note))
    ours, theirs = socket.socketpair()
    command = sys.executable, "-m", "ferrule.process.child", str(theirs.fileno())
    with (
        ours,
        subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()]) as child,
    ):
        theirs.close()
        ours.sendall(struct.pack("<I", len(data)) + data)
        assert child.wait(60) == 1
        frames = messages.Frames(messages.Reply)
        frames.feed(ours.recv(2**16))
    (reply,) = frames
    assert isinstance(reply, messages.Failed)
    assert reply.cause.startswith(("DecodeError", "ValidationError"))
    assert not note.exists()
    pickle.loads(data)
    assert note.exists()
