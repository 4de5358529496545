"""`ferrule run-batch`, as a command."""

import codecs
import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from ferrule.server.batch_files import Requests
from ferrule.server.protocols import BODIES
from tests.support.adapters import adapted_oracle, adapter
from tests.support.puppet import say
from tests.support.serving import MODEL, PUPPET, ROOT, until

ASK = [{"role": "user", "content": say("héllo")}]
GOOD = {
    "/v1/chat/completions": {"messages": ASK},
    "/v1/completions": {"prompt": say("héllo")},
    "/v1/responses": {"input": ASK},
    "/v1/messages": {"model": MODEL, "messages": ASK, "max_tokens": 20},
    "/v1/messages/count_tokens": {"model": MODEL, "messages": ASK},
    "/tokenize": {"prompt": "a cat"},
    "/detokenize": {"tokens": [70, 71]},
}


def line(custom_id, url="/v1/completions", method="POST", **body):
    request = {"custom_id": custom_id, "method": method, "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False).encode()


BAD = [
    (b'{"custom_id": "cut', None, 400, "not a JSON object"),
    (b"{}\r{}", None, 400, "carriage return"),
    (b"[1]", None, 400, "not a JSON object"),
    (b'{"custom_id": "\xe9"}', None, 400, "UTF-8"),
    (line("latin", prompt="?").replace(b"?", b"\xe9"), "latin", 400, "UTF-8"),
    (b'{"body": ' + b"[" * 5000, None, 400, "not a JSON object"),
    (line(None, prompt="a"), None, 400, "custom_id is required"),
    (line("/tokenize", prompt="a"), "/tokenize", 400, "same custom_id"),
    (line("url", "/v1/nothing"), "url", 404, "'/v1/nothing'"),
    (line("get", method="GET", prompt="a"), "get", 405, "POST"),
    (b'{"custom_id": "bare", "url": "/tokenize"}', "bare", 400, "body is required"),
    (line("stream", prompt="a", stream=True), "stream", 400, "cannot stream"),
    (line("large", prompt="a" * 50000), None, 413, "max_body_bytes"),
    (line("model", prompt="a", model="other"), "model", 404, "'other'"),
    (line("cold", prompt="a", temperature=-1), "cold", 400, "temperature"),
    (line("many", prompt="a", n=9), "many", 400, "8 is the most"),
    (line("fails", prompt=say("<fail>")), "fails", 500, "as the prompt asked"),
]


@contextlib.contextmanager
def started(model, source, target, *flags):
    files = ["-i", source, "-o", target, "--model", model, "--served-model-name", MODEL]
    with subprocess.Popen(
        [sys.executable, "-m", "ferrule", "run-batch", *map(str, [*files, *PUPPET, *flags])],
        cwd=ROOT,
        env=os.environ | {"FERRULE_PLATFORM": "reference"},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    log = process.communicate(timeout=120)[1]
    assert "Traceback" not in log or "as the prompt asked" in log
    return process.returncode, log


def results_in(path):
    return [json.loads(each) for each in path.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def mixed(assistant, tmp_path_factory):
    """Good lines, bad ones, and many with several samples, for a queue of eight."""
    folder = tmp_path_factory.mktemp("batch")
    source, target, config = folder / "in.jsonl", folder / "out.jsonl", folder / "flags.yaml"
    lines = [line(kind.path, kind.path, **GOOD[kind.path]) for kind in BODIES]
    lines += [each[0] for each in BAD]
    lines += [line(f"n{i}", prompt=["a", "b"], n=1 + i % 4, max_tokens=2) for i in range(40)]
    source.write_bytes(codecs.BOM_UTF8 + b"\r\n".join(lines))
    target.write_text("an earlier run\n" * 10000)
    config.write_text("max-num-seqs: 4\nmax-queued-requests: 4\nmax-body-bytes: 10000\n")
    with started(assistant, source, target, "--config", config) as process:
        status, log = finish(process)
    results = results_in(target)
    assert status == 0 and len(results) == len({each["id"] for each in results}) == len(lines)
    assert f"{len(lines) - len(BAD)} answered, {len(BAD)} failed: see" in log
    answers = {each["custom_id"]: each["response"] for each in results if not each["error"]}
    return answers, {each["error"]["line"]: each for each in results if each["error"]}


@pytest.mark.parametrize("url", [kind.path for kind in BODIES])
def test_every_route_answers_as_it_does_over_http(mixed, server, url):
    response, expected = mixed[0][url], server.http.post(url, json=GOOD[url]).json()
    assert response["status_code"] == 200 and response["body"].keys() == expected.keys()
    if "usage" in expected:
        assert "héllo" in str(response["body"])
    else:
        assert response["body"] == expected


@pytest.mark.parametrize("index", range(len(BAD)))
def test_a_bad_line_gets_an_error_with_its_number(mixed, index):
    (_, custom_id, status, cause), number = BAD[index], len(BODIES) + index + 1
    result = mixed[1][number]
    assert (result["custom_id"], result["response"]["status_code"]) == (custom_id, status)
    assert result["error"]["message"].startswith(f"line {number}: ")
    assert cause in result["error"]["message"]


def test_lines_with_many_samples_wait_for_room(mixed):
    for i in range(40):
        assert len(mixed[0][f"n{i}"]["body"]["choices"]) == 2 * (1 + i % 4)


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        (b"{1}\n{2}\n", [1, 2]),
        (b"{1}\n{2}", [1, 2]),
        (b"\xef\xbb\xbf{1}\r\n\xef\xbb\xbf{2}\r\n", [1, 2]),
        (b"\n{1}\n \t\r\n\n{2}\n\n", [2, 5]),
    ],
)
def test_how_a_file_was_saved_changes_neither_its_lines_nor_their_limit(tmp_path, content, numbers):
    (source := tmp_path / "in").write_bytes(content)
    assert list(Requests(str(source), 3)) == list(zip(numbers, [b"{1}", b"{2}"], strict=True))
    assert list(Requests(str(source), 2)) == [(number, None) for number in numbers]


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("missing", "out", "missing: No such file"),
        (".", "out", "not a file"),
        ("empty", "out", "is empty"),
        ("array", "out", "one JSON array"),
        ("wide", "out", "UTF-16"),
        ("in", "missing/out", "cannot write"),
        ("in", "link", "is the input file"),
        ("https://batch.invalid/in", "out", "https://batch.invalid/in is a URL"),
        ("in", "s3://batch.invalid/out", "s3://batch.invalid/out is a URL"),
        ("in", "out", "no-model"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_changes_no_file(tmp_path, source, target, cause):
    good = line("a", prompt="a")
    files = {"in": good, "out": b"kept", "empty": b"\n", "array": b"[\n%b\n]\n" % good}
    files["wide"] = good.decode().encode("utf-16")
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "link").symlink_to("in")
    paths = [name if "://" in name else tmp_path / name for name in (source, target)]
    with started(tmp_path / "no-model", *paths) as process:
        status, log = finish(process)
    assert status == 1 and cause in log
    assert all((tmp_path / name).read_bytes() == content for name, content in files.items())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, None])
def test_a_signal_or_the_engines_death_leaves_whole_lines(assistant, tmp_path, number):
    source, target = tmp_path / "in", tmp_path / "out"
    lines = (line(str(i), prompt="<slow>", max_tokens=2) for i in range(5000))
    source.write_bytes(b"\n".join(lines))
    with started(assistant, source, target, "--max-num-seqs", 2) as process:
        until(lambda: target.exists() and target.stat().st_size, 120)
        if number:
            process.send_signal(number)
        else:
            psutil.Process(process.pid).children()[0].kill()
        status, log = finish(process)
    results = results_in(target)
    assert status == (128 + number if number else 1)
    assert target.read_bytes().endswith(b"\n") and not any(each["error"] for each in results)
    assert f"{len(results)} answered, 0 failed, {5000 - len(results):,} not run" in log


@pytest.mark.long
def test_a_line_s_model_picks_its_adapter(assistant, tmp_path):
    loras = {"a": adapter(tmp_path / "a", assistant), "b": adapter(tmp_path / "b", assistant, 1)}
    source, target, prompt = tmp_path / "in", tmp_path / "out", list(range(20, 40))
    ask = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    source.write_bytes(b"\n".join(line(name, model=name, **ask) for name in (MODEL, *loras)))
    flags = "--lora-modules", f"a={loras['a'].path}", "--lora-resolver-cache-dir", tmp_path
    with started(assistant, source, target, "--dtype=float32", "--enable-lora", *flags) as process:
        assert finish(process)[0] == 0
    bodies = {each["custom_id"]: each["response"]["body"] for each in results_in(target)}
    for name in MODEL, *loras:
        best = adapted_oracle(assistant, loras.get(name)).logits(prompt)[-1].log_softmax(-1).max()
        scores = bodies[name]["choices"][0]["logprobs"]["token_logprobs"]
        assert scores == pytest.approx([best.item()], abs=1e-3)
