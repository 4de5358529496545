"""From the command line and the config file of `ferrule serve` to its settings."""

import json
import shlex
import signal

import pytest
from typer.testing import CliRunner

from ferrule import LoRARequest
from ferrule.cli import app
from ferrule.config import EngineConfig
from ferrule.server.config import HttpConfig, ServiceConfig

CLEAN = """\
model: org/model
port: 8123
max-model-len: 32K
gpu_memory_utilization: 0.5
enforce-eager: true
served-model-name:
  - café
  - second
override-generation-config:
  temperature: 0.5
chat-template: |
  {{ a }}
  {{ b }}
"""
SAVED = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows line ends": CLEAN.replace("\n", "\r\n").encode(),
    "both": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "empty lines": ("\n\n" + CLEAN.replace("\n", "\n\n  \n", 8) + "\n\n").encode(),
    "comments": ("# Ours\n---\n" + CLEAN.replace("\n", "  # why\n# port: 1\n", 8)).encode(),
}


@pytest.fixture
def invoke(monkeypatch, tmp_path):
    """The command's result, and the settings that it would have served with."""
    served = []
    monkeypatch.setattr("ferrule.server.run.serve", lambda *settings: served.append(settings))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)

    def invoke(line, file):
        if file is not None:
            (tmp_path / "c.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            line += " --config c.yaml"
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False)
        return result, served.pop() if served else None

    return invoke


@pytest.fixture
def settings(invoke):
    def settings(line="m", file=None):
        result, served = invoke(line, file)
        assert result.exit_code == 0, result.output
        return served

    return settings


@pytest.fixture
def refusal(invoke):
    def refusal(line="m", file=None):
        result, served = invoke(line, file)
        assert (result.exit_code, served) == (1, None), result.output
        (message,) = result.stderr.splitlines()
        return message

    return refusal


def expected(model="m", **options):
    given = {"model": model, **options}
    records = tuple(
        record(**{name: given.pop(name) for name in record.__struct_fields__ if name in given})
        for record in (EngineConfig, ServiceConfig, HttpConfig)
    )
    assert not given
    return records


@pytest.mark.parametrize("form", SAVED)
def test_a_file_gives_the_same_settings_however_it_was_saved(settings, form):
    assert settings("", SAVED[form]) == expected(
        "org/model",
        port=8123,
        max_model_len=32768,
        gpu_memory_utilization=0.5,
        enforce_eager=True,
        served_model_name=["café", "second"],
        override_generation_config={"temperature": 0.5},
        chat_template="{{ a }}\n{{ b }}\n",
    )


@pytest.mark.parametrize("file", ["", "\ufeff", "# nothing yet\n", "port:\nhost: null\n"])
def test_a_file_that_sets_nothing_leaves_the_defaults(settings, file):
    assert settings(file=file) == settings() == expected()


def test_flags_win_over_the_file_wherever_they_stand(settings):
    flags = "--port 1 --no-enforce-eager --served-model-name own"
    after = settings(f"other {flags}", CLEAN)
    engine, serving, http = after
    assert (engine.model, engine.enforce_eager, engine.max_model_len) == ("other", False, 32768)
    assert (serving.served_model_name, http.port) == (["own"], 1)
    assert settings(f"other --config c.yaml {flags}") == after
    assert settings(f"--config c.yaml --model other {flags}") == after


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("api-key: one", {"api_key": ["one"]}),
        ("api-key: 0123", {"api_key": ["0123"]}),
        ("api-key: [1e3, 0x1F, no, 1_000]", {"api_key": ["1e3", "0x1F", "no", "1_000"]}),
        (
            """allowed-origins: '["https://a.example"]'""",
            {"allowed_origins": ["https://a.example"]},
        ),
        ("revision: 1.10", {"revision": "1.10"}),
        ("--port: '81'", {"port": 81}),
        ("hf-overrides: {a: {b: [1, true]}}", {"hf_overrides": {"a": {"b": [1, True]}}}),
        ("""hf-overrides: '{"a": 1}'""", {"hf_overrides": {"a": 1}}),
        ('hf-overrides: {"rms_norm_eps": 1e-5}', {"hf_overrides": {"rms_norm_eps": 1e-5}}),
        ("enable-prefix-caching: false", {"enable_prefix_caching": False}),
        ("no-enable-prefix-caching: true", {"enable_prefix_caching": False}),
        ("no_enable_prefix_caching: False", {"enable_prefix_caching": True}),
        ("enforce-eager: yes", {"enforce_eager": True}),
        ("tensor-parallel-size: 1\nswap-space: 4\nenable-auto-tool-choice: true", {}),
    ],
)
def test_a_value_in_a_file_means_what_it_would_as_a_flag(settings, file, options):
    assert settings(file=file) == expected(**options)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("max-model-length: 9", "did you mean 'max_model_len'?"),
        ("colour: red", "no option 'colour'"),
        ("config: other.yaml", "no option 'config'"),
        ("port: 2", "port is set twice"),
        ("no_enforce_eager: true", "set twice"),
        ("host: [a, b]", "takes one value"),
        ("no-host: true", "no option 'no-host'"),
        ("no-enable-prefix-caching: flase", "flase"),
        ("host: a: b", "c.yaml"),
        ("\thost: a", "c.yaml"),
        ("host: 'a", "c.yaml"),
        ("hf-overrides: {a: !!python/name:len }", "c.yaml"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_its_line(refusal, lines, cause):
    message = refusal(file=f"\ufeffport: 1\r\n\r\nenforce-eager: true\r\n{lines}\r\n")
    assert "c.yaml" in message and "line 4" in message and cause in message


def test_a_file_that_is_missing_or_holds_no_settings_is_named(refusal):
    assert "cannot read the config file nowhere.yaml" in refusal("m --config nowhere.yaml")
    assert "lines such as 'port: 8000'" in refusal(file="--port 8000")
    assert "c.yaml" in refusal(file="host: café".encode("latin-1"))


def test_a_mistake_in_a_file_does_not_print_the_key_beside_it(refusal):
    assert "s3cret" not in refusal(file="api-key: s3cret: x")


@pytest.mark.parametrize(
    ("line", "options"),
    [
        (
            "m --host 0.0.0.0 --port 8080 --dtype auto --api-key token-1",
            {"host": "0.0.0.0", "port": 8080, "api_key": ["token-1"]},
        ),
        (
            "--model m --max_model_len=8k --gpu_memory_utilization 0.95 --trust-remote-code",
            {"max_model_len": 8000, "gpu_memory_utilization": 0.95, "trust_remote_code": True},
        ),
        (
            "m --served-model-name a b c --api-key k l --max-num-seqs 8",
            {"served_model_name": ["a", "b", "c"], "api_key": ["k", "l"], "max_num_seqs": 8},
        ),
        ("--model=m --served-model-name a b", {"served_model_name": ["a", "b"]}),
        ("--api-key k m", {"api_key": ["k"]}),
        (
            "m --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3",
            {"tool_call_parser": "hermes", "reasoning_parser": "qwen3"},
        ),
        (
            "m -tp 1 --enable-chunked-prefill --disable-log-requests --swap-space 16 "
            "--kv-cache-dtype auto --no-enable-prefix-caching --max-model-len -1",
            {"enable_prefix_caching": False},
        ),
        (
            f"m --allowed-origins '{json.dumps(['https://a.example', '*'])}' --allow-credentials",
            {"allowed_origins": ["https://a.example", "*"], "allow_credentials": True},
        ),
        (
            """m --default-chat-template-kwargs '{"enable_thinking": false}' """
            "--generation-config vllm --uvicorn-log-level warning",
            {
                "default_chat_template_kwargs": {"enable_thinking": False},
                "generation_config": "vllm",
                "uvicorn_log_level": "warning",
            },
        ),
    ],
)
def test_the_usual_command_lines_of_vllm_serve_work(settings, line, options):
    assert settings(line) == expected(**options)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("", "ferrule serve MODEL"),
        ("m --port 65536", "port"),
        ("m --port http", "port"),
        ("m --api-key ''", "api_key"),
        ("m --client-timeout 0", "client_timeout"),
        ("m --tensor-parallel-size 2", "tensor_parallel_size"),
        ("m --hf-overrides {a", "hf_overrides"),
        ("m --lora-modules a=b", "lora_modules needs enable_lora"),
        ("m --allow-runtime-lora-updating", "needs enable_lora"),
    ],
)
def test_a_bad_flag_is_refused_by_name(refusal, line, named):
    assert named in refusal(line)


def test_flags_that_change_nothing_here_are_accepted(settings):
    harmless = (
        "--chat-template-content-format string --enable-request-id-headers --api-server-count 1 "
        "--response-role assistant -O3 --quantization None "
        """--structured-outputs-config '{"backend": "guidance"}'"""
    )
    assert settings(f"m {harmless}") == settings("m")


def test_adapters_are_named_in_either_form_and_in_a_file(settings):
    as_json = json.dumps({"name": "b", "path": "q", "base_model_name": "base"})
    in_file = "lora-modules:\n  - a=/p=1,2\n  - {name: b, path: q, base_model_name: base}"
    for _, serving, _ in (
        settings(f"m --enable-lora --lora-modules a=/p=1,2 '{as_json}'"),
        settings("m --enable-lora", in_file),
    ):
        wanted = [LoRARequest("a", 1, "/p=1,2"), LoRARequest("b", 2, "q", "base")]
        assert serving.lora_requests == wanted


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora-modules a", "NAME=PATH"),
        ("--lora-modules =/a", "NAME=PATH"),
        ("""--lora-modules '{"name": "a", "paht": "/a"}'""", "paht"),
        ("--lora-modules a=/nowhere/a", "'/nowhere/a' must be a folder"),
        ("--lora-modules ./m=/nowhere/a", "the model's own name"),
        ("--lora-resolver-cache-dir /nowhere", "'/nowhere' is not a folder"),
    ],
)
def test_a_mistake_about_adapters_is_refused_before_the_model_loads(monkeypatch, flags, cause):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    result = CliRunner().invoke(app, shlex.split(f"serve ./m --port 0 --enable-lora {flags}"))
    assert result.exit_code == 1 and cause in result.stderr


def test_a_flag_overrules_vllm_s_variable(settings, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    assert settings("m --enable-lora")[2].loads_adapters
    assert not settings("m --enable-lora --no-allow-runtime-lora-updating")[2].loads_adapters
