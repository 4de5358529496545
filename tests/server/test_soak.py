"""Many clients at once, of which some leave early and some send nonsense."""

import asyncio
import collections
import json
import random
import time
from typing import NamedTuple

import aiohttp
import psutil
import pytest

from tests.support.puppet import say
from tests.support.serving import FIELDS, GENERATING, PUPPET, Server, body_for, until

NUM_CLIENTS = 200
MALFORMED, LEAVING = 0.1, 0.15
WORDS = ["the", "cat", "sat", "on", "mat", "dog", "naïve", "鼠"]
CALL = '<think>so</think><tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
FLAGS = [
    *("--max-model-len", 512, "--max-num-seqs", 32, "--max-queued-requests", 256),
    *("--kv-cache-memory-bytes", 2**19),  # 1,024 tokens, which a full batch outgrows
    "--disable-uvicorn-access-log",
]


def schema_in(path, schema):
    form = {"type": "json_schema", "name": "answer", "schema": schema}
    if path == "/v1/messages":
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    if path == "/v1/responses":
        return {"text": {"format": form}}
    return {"response_format": {"type": "json_schema", "json_schema": form}}


def tool_in(path, schema, is_required):
    function = {"name": "add", "parameters": schema}
    if path == "/v1/messages":
        choice = {"type": "any" if is_required else "auto"}
        return {"tools": [{"name": "add", "input_schema": schema}], "tool_choice": choice}
    tool = {"type": "function"} | (function if path == "/v1/responses" else {"function": function})
    return {"tools": [tool], "tool_choice": "required" if is_required else "auto"}


def good_body(path, rng):
    """Prompts share their beginnings, and few schemas come twice."""
    text = "the dog " * rng.randrange(12) + " ".join(rng.choices(WORDS, k=rng.randrange(1, 20)))
    number = {"type": "integer", "minimum": 0, "maximum": rng.randrange(1, 10**6)}
    schema = {"type": "object", "properties": {"a": number}, "required": ["a"]}
    more, kind = {"stream": rng.random() < 0.6}, rng.random()
    if kind < 0.15:
        more |= schema_in(path, schema)
    elif kind < 0.3 and "tool_choice" in FIELDS[path]:
        text += say(CALL)
        more |= tool_in(path, schema, is_required=rng.random() < 0.5)
    elif kind < 0.45 and path.endswith("completions"):
        more |= {"n": rng.randint(2, 3), "stop": ["at", "do"], "prompt_logprobs": 2}
    return body_for(path, text, rng.choice([4, 16, 48, 128]), **more)


def bad_content(path, rng):
    body = good_body(path, rng)
    whole = json.dumps(body).encode()
    mistakes = [
        {"model": "another"},
        {"temperature": -1},
        {"top_p": "high"},
        dict.fromkeys(("messages", "input", "prompt"), 7),
        body_for(path, "x" * 600),
        body_for(path, "\ud800"),
        body_for(path, "the cat", -1),
    ]
    broken = [whole[: rng.randrange(len(whole))], b"\xff" + rng.randbytes(40), b"[" * 5000]
    return rng.choice(broken + [json.dumps(body | each).encode() for each in mistakes])


async def ask(session, path, content):
    headers = {"content-type": "application/json"}
    async with session.post(path, data=content, headers=headers) as response:
        return response.status, await response.read()


async def client(session, rng, deadline, outcomes):
    """It learns how long an answer takes, so as to leave at any stage of one."""
    usual_seconds = 1
    while (began := time.monotonic()) < deadline:
        path, is_malformed = rng.choice(GENERATING), rng.random() < MALFORMED
        content = bad_content(path, rng) if is_malformed else json.dumps(good_body(path, rng))
        patience = rng.uniform(0, usual_seconds) if rng.random() < LEAVING else None
        try:
            status, answer = await asyncio.wait_for(ask(session, path, content), patience)
        except TimeoutError:
            assert patience is not None, "a request was never answered"
            outcomes["left"] += 1
            continue
        outcomes[status] += 1
        report = path, status, content[:1000], answer[-500:]
        if status == 429:
            await asyncio.sleep(rng.random())
        elif is_malformed:
            assert status in (400, 404) and json.loads(answer)["error"]["message"], report
        else:
            assert status == 200 and b'"error":{' not in answer, report
            assert b"event: error" not in answer, report
            usual_seconds = time.monotonic() - began


async def crowd(url, seconds, seed, outcomes):
    deadline, connector = time.monotonic() + seconds, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector) as session:
        rngs = (random.Random(f"{seed} {i}") for i in range(NUM_CLIENTS))
        await asyncio.gather(*(client(session, rng, deadline, outcomes) for rng in rngs))


class Footprint(NamedTuple):
    mebibytes: float
    num_files: int


def at_rest(server):
    """Of the server's process and of the engine's, once every client has gone."""
    front = psutil.Process(server.process.pid)
    until(server.is_idle)
    until(lambda: len(front.net_connections("inet")) <= 2)  # the listener, and our own
    return [Footprint(p.memory_info().rss / 2**20, p.num_fds()) for p in (front, server.engine)]


@pytest.mark.parametrize("seconds", [12, pytest.param(600, marks=pytest.mark.long)])
def test_a_crowd_leaves_no_error_and_no_leak_behind(assistant, seconds):
    outcomes = collections.Counter()
    with Server(assistant, *PUPPET, *FLAGS) as server:
        asyncio.run(crowd(server.url, seconds / 4, "warm-up", outcomes))
        before = at_rest(server)
        asyncio.run(crowd(server.url, seconds * 3 / 4, "soak", outcomes))
        after, metrics = at_rest(server), server.metrics()
        assert "Traceback" not in server.log

    print(f"{outcomes.total()} requests in {seconds} s: {dict(outcomes)}")
    counted = "generation_tokens_total", "num_preemptions_total", "prefix_cache_hits_total"
    print(*(f"{name}: {metrics[name]:.0f}" for name in counted))
    for name, old, new in zip(("server", "engine"), before, after, strict=True):
        print(
            f"{name}: {old.mebibytes:.1f} to {new.mebibytes:.1f} MiB, "
            f"{old.num_files} to {new.num_files} file descriptors"
        )
    assert all(outcomes[kind] for kind in (200, 400, "left"))
    assert all(metrics[name] for name in counted)
    for old, new in zip(before, after, strict=True):
        assert new.num_files <= old.num_files
        assert new.mebibytes < old.mebibytes + 32
