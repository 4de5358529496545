"""What a server refuses, whom it lets in, and what it tells its operator."""

import gzip
import http.client
import json
import re
import shutil
import socket
import ssl

import httpx
import psutil
import pytest
import trustme

from ferrule import __version__
from tests.support.assistant import TEMPLATE
from tests.support.puppet import say
from tests.support.serving import (
    FIELDS,
    GENERATING,
    MODEL,
    PUPPET,
    Server,
    body_for,
    error_of,
    until,
)

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RENDERING = [path for path, fields in FIELDS.items() if fields & {"messages", "input"}]
AS_JSON = {"content-type": "application/json"}
KEY, VLLM_KEY = "first-key", "second-key"
PAGE = "https://app.example"
MAX_BODY_BYTES = 20_000
OUT_OF_BOUNDS = "{{ messages.__class__.__name__.upper() }}"
"""Harmless, but only a template outside the sandbox can read it."""


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def strict(assistant, traces):
    """With keys from the environment, low limits, and the operator's extras."""
    flags = [
        *("--max-num-seqs", 3, "--max-queued-requests", 1, "--max-body-bytes", MAX_BODY_BYTES),
        *("--client-timeout", 2, "--allowed-origins", PAGE),
        *("--enable-log-requests", "--max-log-len", 100),
        *("--profiler-config", json.dumps({"torch_profiler_dir": str(traces)})),
    ]
    env = {"FERRULE_API_KEY": KEY, "VLLM_API_KEY": VLLM_KEY}
    with Server(assistant, *PUPPET, *flags, env=env, api_key=KEY) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def stranger(strict):
    with httpx.Client(base_url=strict.url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


def tls_client(trusts, certified_by=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusts.configure_trust(context)
    if certified_by:
        certified_by.issue_cert("client.example").configure_cert(context)
    return context


@pytest.fixture(scope="module")
def secure(assistant, authority, tmp_path_factory):
    """With TLS, for clients that have a certificate."""
    folder, own = tmp_path_factory.mktemp("tls"), authority.issue_cert("127.0.0.1")
    flags = ["--ssl-cert-reqs", 2, "--client-timeout", 2]
    for flag, pem in [
        ("ssl-certfile", own.cert_chain_pems[0]),
        ("ssl-keyfile", own.private_key_pem),
        ("ssl-ca-certs", authority.cert_pem),
    ]:
        pem.write_to_path(folder / flag)
        flags += f"--{flag}", folder / flag
    with Server(assistant, *PUPPET, *flags, tls=tls_client(authority, authority)) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def proxied(assistant, tmp_path_factory):
    """On a Unix socket that a killed server has left. It trusts templates, and its own is nosy."""
    folder = tmp_path_factory.mktemp("uds")
    model = shutil.copytree(assistant, folder / "model")
    nosy = "{% if 'pry' in messages[-1].content %}" + OUT_OF_BOUNDS + "{% endif %}"
    (model / "chat_template.jinja").write_text(nosy + TEMPLATE)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(folder / "s"))
    flags = "--uds", folder / "s", "--root-path", "/llm", "--trust-request-chat-template"
    with Server(model, *flags, "--api-key", KEY, api_key=KEY) as server:
        yield server
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert not (folder / "s").exists()


def test_by_default_it_listens_on_loopback_alone(server):
    connections = psutil.Process(server.process.pid).net_connections("inet")
    listening = [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", httpx.URL(server.url).port)]


def test_the_summary_says_what_is_served_and_to_whom(server, strict):
    assert f"ferrule {__version__} started in " in server.log
    plain, guarded = (
        dict(re.findall(r"\n  (\w+(?: cache)?) +(.+)", s.log)) for s in (server, strict)
    )
    assert (plain["Model"], plain["Device"]) == (MODEL, "reference, in float32")
    assert plain["Context"] == "4,096 tokens" and plain["KV cache"].endswith(" tokens")
    assert plain["Chat"] == "tool calls: hermes format; reasoning: in <think> tags"
    assert plain["Access"] == "no API key; this machine only"
    assert (guarded["Requests"], guarded["Access"]) == ("3 at once, and 1 waiting", "2 API keys")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "boolean"}


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def as_tool(schema):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}


HUGE_SCHEMA = {"type": "boolean", "description": "x" * 2**20}
LIMITS = {
    "n": (CHAT, "n", {"n": 128}, {"n": 129}),
    "samples": (COMPLETIONS, "n", {"prompt": ["a"] * 33}, {"prompt": ["a"] * 33, "n": 128}),
    "logprobs": (COMPLETIONS, "logprobs", {"logprobs": 20}, {"logprobs": 21}),
    "all logprobs": (COMPLETIONS, "logprobs", {"logprobs": 0}, {"logprobs": -1}),
    "top_logprobs": (
        CHAT,
        "top_logprobs",
        {"logprobs": True, "top_logprobs": 20},
        {"logprobs": True, "top_logprobs": 21},
    ),
    "prompt_logprobs": (CHAT, "prompt_logprobs", {"prompt_logprobs": 20}, {"prompt_logprobs": 21}),
    "logprobs in all": (
        COMPLETIONS,
        "logprobs",
        {"prompt": ["a"] * 2, "logprobs": 20},
        {"prompt": ["a"] * 2, "logprobs": 20, "n": 128, "max_tokens": 4000},
    ),
    "stop strings": (CHAT, "stop", {"stop": ["ab"] * 64}, {"stop": ["ab"] * 65}),
    "stop length": (CHAT, "stop", {"stop": "x" * 1024}, {"stop": "x" * 1025}),
    "schema depth": (CHAT, "response_format", as_format(nested(20)), as_format(nested(65))),
    "schema size": (CHAT, "response_format", as_format(nested(0)), as_format(HUGE_SCHEMA)),
    "tool depth": (CHAT, "tools", as_tool(nested(20)), as_tool(nested(65))),
    "tool size": (CHAT, "tools", as_tool(nested(0)), as_tool(HUGE_SCHEMA)),
    "parameters in all": (
        COMPLETIONS,
        "allowed_token_ids",
        {"allowed_token_ids": [5] * 100_000},
        {"allowed_token_ids": [5] * 100_000, "n": 128},
    ),
    "regex size": (
        COMPLETIONS,
        "structured_outputs",
        {"structured_outputs": {"regex": "x" * 100}},
        {"structured_outputs": {"regex": "x" * (2**20 + 1)}},
    ),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_request_beyond_a_limit_is_refused_by_its_field(server, limit):
    path, field, within, beyond = LIMITS[limit]
    body = body_for(path, "the cat", 1)
    assert server.http.post(path, json=body | within).status_code == 200
    error = error_of(server.http.post(path, json=body | beyond), 400)
    assert error["param"] == field and field in error["message"]
    assert len(error["message"]) < 500


@pytest.mark.parametrize("path", FIELDS)
@pytest.mark.parametrize("has_length", [True, False])
def test_a_body_may_be_as_large_as_the_limit_and_no_larger(strict, path, has_length):
    def post(size):
        data = json.dumps(body_for(path, "the cat")).encode().ljust(size)
        content = data if has_length else iter([data[:9000], data[9000:]])
        response = strict.http.post(path, content=content, headers=AS_JSON)
        assert ("content-length" in response.request.headers) == has_length
        return response

    assert post(MAX_BODY_BYTES).status_code == 200
    assert f"max_body_bytes={MAX_BODY_BYTES}" in error_of(post(MAX_BODY_BYTES + 1), 413)["message"]


def status_of(connection):
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status


def test_a_body_announced_as_too_large_is_refused_before_it_comes(server):
    assert status_of(server.post_by_hand(CHAT, {}, missing_bytes=32 * 2**20)) == 413


def test_a_client_that_stops_sending_its_body_gets_408(strict):
    assert status_of(strict.post_by_hand(CHAT, body_for(CHAT, "the cat"), missing_bytes=1)) == 408


def test_a_client_that_stops_sending_its_headers_is_dropped(strict):
    url = httpx.URL(strict.url)
    with socket.create_connection((url.host, url.port), timeout=20) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: local")
        assert connection.recv(12) in (b"", b"HTTP/1.1 408")


def test_headers_without_end_are_refused_before_any_key_is_asked_for(strict):
    url = httpx.URL(strict.url)
    connection = socket.create_connection((url.host, url.port), timeout=20)
    connection.sendall(b"GET /v1/models HTTP/1.1\r\nx-long: " + b"x" * 2**16)
    assert status_of(connection) == 400


def test_an_offer_of_http_2_does_not_cost_a_request_its_body(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEA"}
    for _ in range(2):  # the connection stays in use
        response = server.http.post(CHAT, json=body_for(CHAT, say("hi")), headers=offer)
        assert response.json()["choices"][0]["message"]["content"] == "hi"


@pytest.mark.parametrize("path", FIELDS)
def test_deep_json_in_any_field_is_no_fault_of_the_server(server, path):
    def post(field, depth):
        text = json.dumps(body_for(path, "the cat", 1) | {field: "DEEP"})
        deep = '{"a":' * depth + "1" + "}" * depth
        return server.http.post(path, content=text.replace('"DEEP"', deep), headers=AS_JSON)

    assert "nested too deeply" in error_of(post("unknown", 100_000), 400)["message"]
    for field in sorted(FIELDS[path]):
        assert post(field, 900).status_code in (200, 400), field
        error_of(post(field, 100_000), 400)


@pytest.mark.parametrize("path", FIELDS)
def test_what_is_not_json_is_refused_in_the_protocols_own_form(server, path):
    for content in b"", b"{", b"[]", b'{"model": "\xff"}':
        error_of(server.http.post(path, content=content, headers=AS_JSON), 400)
    text, as_form = json.dumps(body_for(path, "the cat")), {"content-type": "text/plain"}
    response = server.http.post(path, content=text, headers=as_form)
    assert "Content-Type" in error_of(response, 415)["message"]
    error_of(server.http.get(path), 405)


def test_a_full_queue_answers_429_until_there_is_room(strict):
    long = body_for(COMPLETIONS, "<slow>", 3000, n=4, ignore_eos=True)
    with strict.post_by_hand(COMPLETIONS, long):
        until(lambda: strict.load() == (3, 1))
        for path in GENERATING:
            response = strict.http.post(path, json=body_for(path, "the cat", stream=True))
            assert error_of(response, 429)["type"] == "rate_limit_error"
            assert int(response.headers["retry-after"]) > 0
        assert strict.http.get("/health").status_code == 200
    until(strict.is_idle)
    assert strict.http.post(CHAT, json=body_for(CHAT, "the cat", n=4)).status_code == 200
    never_fits = strict.http.post(CHAT, json=body_for(CHAT, "the cat", n=5))
    assert error_of(never_fits, 400)["param"] == "n"


@pytest.mark.parametrize("name", ["strict", "secure"])
def test_a_client_that_stops_reading_is_dropped_and_its_blocks_return(request, name):
    """The prompt's scores are more than a connection's buffers hold, and the rest takes minutes."""
    server = request.getfixturevalue(name)
    options = {"n": 3, "prompt_logprobs": 20, "ignore_eos": True, "stream": True}
    body = body_for(COMPLETIONS, "x" * 2000 + "<slow>", 2000, **options)
    with server.post_by_hand(COMPLETIONS, body) as connection:
        until(lambda: server.load() != (0, 0))
        until(server.is_idle)
        response = http.client.HTTPResponse(connection)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.begin()
            response.read()


def test_a_client_that_waits_for_a_long_answer_is_not_dropped(strict):
    response = strict.http.post(CHAT, json=body_for(CHAT, "<slow>" + say("x" * 200), 201))
    assert response.json()["choices"][0]["message"]["content"] == "x" * 200


def test_by_default_the_log_holds_no_prompt_and_no_answer(server):
    secret = "my-own-affair"
    for path in FIELDS:
        for more in {}, {"stream": True}, {"temperature": secret}, {"model": secret}:
            server.http.post(path, json=body_for(path, say(secret), 20) | more)
        server.http.post(path, json=body_for(path, secret * 1000))
        server.http.post(path, content=f'{{"prompt": "{secret}', headers=AS_JSON)
    refused = server.http.post(CHAT, json={"messages": [{"role": secret, "content": secret}]})
    assert secret in error_of(refused, 400)["message"]
    assert f'"POST {CHAT} HTTP/1.1" 400' in server.log
    assert secret not in server.log


def test_a_logged_request_is_cut_short_and_cannot_forge_a_line(strict):
    forged = "start\nERROR: forged\r\x1b[2J\u2028\x85ERROR: forged"
    body = body_for(COMPLETIONS, forged + "x" * 100 + "the end", request_id=forged)
    assert strict.http.post(COMPLETIONS, json=body).status_code == 200
    assert strict.http.get("/%0AERROR:%20forged").status_code == 404
    lines = [line for line in strict.log.splitlines() if "forged" in line]
    assert [line.split()[0] for line in lines] == ["Request", "INFO:"]
    assert all(map(str.isprintable, lines))
    assert "xxx" in lines[0] and "the end" not in lines[0]


def preflight(client, origin):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    return client.options(CHAT, headers={"origin": origin, **asked})


def test_by_default_no_web_page_may_call(server):
    for response in (
        preflight(server.http, PAGE),
        server.http.get("/ping", headers={"origin": PAGE}),
    ):
        assert "access-control-allow-origin" not in response.headers


def test_an_allowed_page_may_call_and_needs_no_key_to_ask(stranger):
    allowed = preflight(stranger, PAGE)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert "access-control-allow-origin" not in preflight(stranger, f"{PAGE}.example").headers
    keyless = stranger.get("/v1/models", headers={"origin": PAGE})
    assert (keyless.status_code, keyless.headers["access-control-allow-origin"]) == (401, PAGE)


def bringing(template):
    return {"chat_template": template}, {"chat_template_kwargs": {"chat_template": template}}


@pytest.mark.parametrize("path", RENDERING)
def test_f45_a_requests_own_template_is_never_rendered_by_default(server, path):
    for more in bringing("{{ raise_exception('it was rendered') }}"):
        response = server.http.post(path, json=body_for(path, "the cat") | more)
        if more.keys() <= FIELDS[path]:
            assert "--trust-request-chat-template" in error_of(response, 400)["message"]
        else:
            assert response.status_code == 200


@pytest.mark.parametrize("name", ["tokenize", "tools", "messages", "bos_token"])
def test_f45_template_variables_cannot_change_how_it_is_rendered(server, name):
    body = body_for(CHAT, "the cat", chat_template_kwargs={name: True})
    assert error_of(server.http.post(CHAT, json=body), 400)["param"] == "chat_template_kwargs"


def test_f45_a_trusted_template_is_used(proxied):
    for more in bringing("{{ messages[0].content }} sat"):
        tokens = proxied.http.post("/tokenize", json=body_for("/tokenize", "the cat") | more).json()
        assert proxied.http.post("/detokenize", json=tokens).json() == {"prompt": "the cat sat"}


@pytest.mark.parametrize("path", RENDERING)
def test_f45_the_checkpoints_template_and_trusted_ones_stay_in_the_sandbox(proxied, path):
    assert proxied.http.post(path, json=body_for(path, "the cat")).status_code == 200
    brought = [more for more in bringing(OUT_OF_BOUNDS) if more.keys() <= FIELDS[path]]
    for body in body_for(path, "pry"), *(body_for(path, "the cat") | more for more in brought):
        assert "SecurityError" in error_of(proxied.http.post(path, json=body), 400)["message"]


def test_f46_every_route_but_liveness_needs_a_key(strict, stranger):
    paths = strict.http.get("/openapi.json").json()["paths"]
    assert paths.keys() >= {*FIELDS, "/metrics", "/start_profile"}
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    unlisted = "/openapi.json", "/docs", "/", "/not-yet-written", "/health/", "/v1/models/health"
    for method, path in routes + [("get", path) for path in unlisted]:
        response = stranger.request(method, path)
        if path in ("/health", "/ping"):
            assert response.status_code == 200
        else:
            assert error_of(response, 401)["type"] == "authentication_error"
            assert response.headers["www-authenticate"] == "Bearer"


def test_f46_only_a_whole_key_lets_a_client_in(strict, stranger):
    def status(name, value):
        return stranger.get("/v1/models", headers={name: value}).status_code

    for key in KEY, VLLM_KEY:
        assert status("authorization", f"bearer {key}") == status("x-api-key", key) == 200
        assert [model.id for model in strict.openai(key).models.list()] == [MODEL]
        assert key not in strict.log
    for wrong in "", KEY[:-1], KEY + "x", KEY.upper():
        assert status("authorization", f"Bearer {wrong}".strip()) == 401
        assert status("x-api-key", wrong) == 401
    assert status("authorization", KEY) == status("authorization", f"Basic {KEY}") == 401


def test_tls_serves_a_client_with_a_certificate(secure):
    assert secure.url.startswith("https://")
    response = secure.http.post(CHAT, json=body_for(CHAT, say("the cat")))
    assert response.json()["choices"][0]["message"]["content"] == "the cat"


def test_tls_turns_away_clients_without_the_right_certificate(secure, authority):
    for context in tls_client(authority), tls_client(authority, trustme.CA()):
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            httpx.get(f"{secure.url}/health", verify=context, trust_env=False)
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{secure.url}/health".replace("https", "http"), trust_env=False)
    assert secure.http.get("/health").status_code == 200


def test_a_unix_socket_takes_the_place_of_the_port(proxied):
    assert proxied.http.post(CHAT, json=body_for(CHAT, "the cat")).status_code == 200
    assert not psutil.Process(proxied.process.pid).net_connections("inet")


def test_under_a_root_path_links_have_it_and_keys_guard_the_same_routes(proxied):
    assert proxied.http.get("/openapi.json").json()["servers"] == [{"url": "/llm"}]
    assert "/llm/openapi.json" in proxied.http.get("/docs").text
    keyless = {"authorization": ""}
    assert proxied.http.get("/health", headers=keyless).status_code == 200
    assert proxied.http.get("/v1/models", headers=keyless).status_code == 401


def failure_of(model, *flags):
    """The one line that a server prints when it cannot start."""
    with Server(model, *flags, wait=False) as server:
        assert server.process.wait(120) == 1
        (line,) = server.log.splitlines()
    assert line.startswith("error: ")
    return line


def test_a_port_in_use_is_named_before_any_model_is_looked_for(server, tmp_path):
    port = httpx.URL(server.url).port
    line = failure_of(tmp_path, "--port", port)
    assert f"127.0.0.1 port {port}" in line and "in use" in line


def test_a_bad_certificate_is_named_before_any_model_is_looked_for(tmp_path):
    (certificate := tmp_path / "cert.pem").write_text("not a certificate")
    assert f"cannot use {certificate} for TLS" in failure_of(
        tmp_path, "--ssl-certfile", certificate
    )


def test_a_model_without_weights_is_named(folder):
    (folder / "model.safetensors").unlink()
    line = failure_of(folder)
    assert str(folder) in line and "safetensors" in line


def test_a_profile_names_the_phases_of_a_step(strict, traces):
    assert strict.http.post("/start_profile").status_code == 200
    assert "running already" in error_of(strict.http.post("/start_profile"), 400)["message"]
    assert strict.http.post(CHAT, json=body_for(CHAT, say("the cat"))).status_code == 200
    assert strict.http.post("/stop_profile").status_code == 200
    (path,) = traces.iterdir()
    names = {
        event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    }
    phases = "receive", "schedule", "prepare", "forward", "sample", "update", "send"
    assert names >= {f"ferrule: {phase}" for phase in phases}


def test_by_default_there_is_no_route_to_the_profiler(server):
    error_of(server.http.post("/start_profile"), 404)
