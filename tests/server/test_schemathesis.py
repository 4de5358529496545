"""Requests that schemathesis makes up from the server's own description."""

import collections
import json
import re
import subprocess
import sys

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from tests.support.serving import FIELDS, GENERATING, Server, body_for, until

SEED = 4
ROLES = "user", "assistant", "system", "tool"


@pytest.fixture(scope="module")
def unscripted(assistant):
    """No made-up prompt can ask this one to fail, and its answers are short."""
    with Server(assistant, "--max-model-len", 256, "--disable-uvicorn-access-log") as server:
        yield server


def with_known_role(message):
    if not isinstance(message, dict) or message.get("role") in ROLES:
        return message
    return message | {"role": ROLES[len(str(message)) % len(ROLES)]}


def is_accepted_once_mended(server, path, body):
    """Each field that is refused gives way to a good one, so that the rest reach the engine."""
    good, headers = body_for(path, "the cat"), {"content-type": "application/json"}
    body = {name: value for name, value in body.items() if name != "model"}
    if isinstance(body.get("messages"), list):
        body["messages"] = [with_known_role(message) for message in body["messages"]]
    while True:
        content = json.dumps(good | body, default=repr)
        response = server.http.post(path, content=content, headers=headers)
        assert response.status_code < 500, (content, response.text, server.log[-3000:])
        if response.status_code == 200:
            assert not re.search(r'"(server|api)_error"', response.text), (content, response.text)
            return True
        error = response.json()["error"]
        words = re.findall(r"\w+", f"{error.get('param')} {error['message']}")
        if not (named := [word for word in words if word in body]):
            return False
        del body[named[0]]


def try_out(server, operation, mode, num_cases):
    counts = collections.Counter()

    @seed(SEED)
    @settings(
        max_examples=num_cases,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def send(case):
        response = case.call(timeout=120)
        case.validate_response(response, checks=[not_a_server_error])
        counts["cases"] += 1
        counts["200 as made"] += response.status_code == 200
        if case.path in FIELDS and isinstance(case.body, dict):
            counts["200 once mended"] += is_accepted_once_mended(server, case.path, case.body)

    send()
    print(operation.label, mode.value, dict(counts))
    return counts


@pytest.mark.parametrize("num_cases", [15, pytest.param(200, marks=pytest.mark.long)])
def test_no_made_up_request_gets_a_5xx(unscripted, num_cases):
    schema = schemathesis.openapi.from_url(f"{unscripted.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    assert {operation.path for operation in operations} > FIELDS.keys()
    for operation in operations:
        counts = try_out(unscripted, operation, GenerationMode.POSITIVE, num_cases)
        if operation.path in GENERATING:
            assert counts["200 once mended"] > counts["cases"] / 2
        if operation.path in FIELDS:
            try_out(unscripted, operation, GenerationMode.NEGATIVE, num_cases)
    until(unscripted.is_idle)
    assert "Traceback" not in unscripted.log


@pytest.mark.long
def test_no_boundary_value_gets_a_5xx(unscripted, tmp_path):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{unscripted.url}/openapi.json"]
    flags = ["--phases", "coverage", "--checks", "not_a_server_error", "--seed", str(SEED)]
    result = subprocess.run(command + flags, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) generated", result.stdout)[1]) > 100
    print(result.stdout)
    assert "Traceback" not in unscripted.log
