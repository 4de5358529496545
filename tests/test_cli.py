import itertools
import json
import os
import pty
import shlex
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest
from typer.testing import CliRunner

from ferrule import LLM, __version__
from ferrule.backend import Linear
from ferrule.cli import app
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from tests.support import EOS, complete, editing, greedy, scripted
from tests.support.checkpoints import byte_level_tokenizer
from tests.support.graphs import GraphPlatform
from tests.support.plugins import CpuPlatform

FERRULE = [sys.executable, "-m", "ferrule"]


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setenv("FERRULE_PLATFORM", "reference")


def ferrule(line, status=0, typed=None):
    result = CliRunner().invoke(app, shlex.split(line), typed, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def asked(monkeypatch):
    """The text and the parameters of each prompt that is streamed."""
    calls, stream = [], LLM.stream

    def spy(llm, prompt, params):
        calls.append((prompt["prompt"], params))
        return stream(llm, prompt, params)

    monkeypatch.setattr(LLM, "stream", spy)
    return calls


@pytest.fixture
def saying(monkeypatch, tiny):
    """Gives the command for a chat in which every answer is the same text."""

    def command(text):
        script = [*byte_level_tokenizer().encode(text, add_special_tokens=False), EOS]
        monkeypatch.setattr(LLM, "get_default_sampling_params", lambda _: scripted(script))
        return f"chat {tiny} --logits-processors tests.support.driving:Script"

    return command


@pytest.mark.parametrize(
    ("line", "expected"),
    [("--help", "doctor"), ("--version", __version__), ("bench suite -h", "--max-model-len")],
)
def test_help_imports_no_torch(line, expected):
    command = [sys.executable, "-X", "importtime", "-m", "ferrule", *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.split()[-1] for row in result.stderr.splitlines()}
    assert expected in result.stdout
    assert "typer" in imported and not {"torch", "transformers"} & imported


def test_every_option_has_a_flag_with_its_description():
    text = "".join(ferrule("chat --help").stdout.split())
    for field in msgspec.structs.fields(EngineConfig):
        assert field.required or f"--{field.name.replace('_', '-')}" in text
        assert "".join(field.type.__metadata__[-1].description.split()) in text


def test_flags_reach_the_engine_as_vllm_spells_them(monkeypatch, caplog):
    received = []

    def refuse(_llm, **options):
        received.append(EngineConfig(**options))
        raise FerruleError("far enough")

    monkeypatch.setattr(LLM, "__init__", refuse)
    ferrule(
        "chat --block-size 16 --disable-log-stats org/model -tp 1 --max-model-len 2K "
        "--kv_cache_memory_bytes=1.5m --gpu-memory-utilization .5 --no-enable-prefix-caching "
        "--enforce-eager --revision 123 --logprobs-mode raw_logits --max-logprobs -1 "
        """--hf-overrides '{"rope_theta": 10}' --logits-processors a:B --logits-processors c:D""",
        status=1,
    )
    assert received == [
        EngineConfig(
            model="org/model",
            max_model_len=2048,
            kv_cache_memory_bytes=1_500_000,
            gpu_memory_utilization=0.5,
            enable_prefix_caching=False,
            enforce_eager=True,
            revision="123",
            logprobs_mode="raw_logits",
            max_logprobs=-1,
            hf_overrides={"rope_theta": 10},
            logits_processors=["a:B", "c:D"],
        )
    ]
    assert [text.split()[0] for text in caplog.messages] == ["block_size", "disable_log_stats"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("chat ./[red]absent[/]", "./[red]absent[/] is not a folder"),
        ("chat ./\x1b[2Jabsent", "./[2Jabsent is not a folder"),
        ("chat --max-model-length 8 MODEL", "did you mean 'max_model_len'?"),
        ("chat MODEL --frobnicate", "no option 'frobnicate'"),
        ("chat MODEL -tp 2", "does not support tensor_parallel_size=2"),
        ("chat MODEL --enable-expert-parallel", "does not support enable_expert_parallel=True"),
        ("chat MODEL --max-num-seqs many", "max_num_seqs='many' is not valid"),
        ("chat MODEL --hf-overrides {", "hf_overrides='{' is not valid"),
        ("chat ./absent --top-p 2", "top_p=2.0 is not valid"),
        ("chat MODEL --skip-tokenizer-init", "chat needs a tokenizer"),
        ("chat MODEL --max-model-len 16 --prompt 0123456789", "max_model_len=16"),
        ("bench latency --model MODEL --input-len 500", "628 tokens in and out"),
        ("bench throughput --model MODEL --dataset-name sharegpt", "no dataset 'sharegpt'"),
        ("bench suite MODEL --only decode-2", "no workload 'decode-2'"),
    ],
)
def test_an_error_is_one_plain_line(tiny, line, cause):
    result = ferrule(line.replace("MODEL", str(tiny)), status=1)
    (message,) = result.stderr.splitlines()
    assert message.startswith("error: ") and cause in message
    assert not result.stdout


def test_a_misspelt_flag_of_the_command_gets_its_own_suggestion():
    assert "--temperature" in ferrule("chat model --temprature 1", status=2).stderr


def test_a_prompt_prints_the_models_answer_and_nothing_else(tiny, llm):
    messages = [{"role": "system", "content": "the dog"}, {"role": "user", "content": "the cat"}]
    answer = complete(llm, greedy(12, ignore_eos=False), llm.render(messages)).text
    flags = "--system-prompt 'the dog' --prompt 'the cat' --temperature 0 --max-tokens 12"
    result = ferrule(f"chat {tiny} {flags}")
    assert result.stdout == "".join(c for c in answer if c.isprintable() or c in "\t\n") + "\n"
    assert "cut off" in result.stderr


def test_sampling_follows_the_checkpoint_unless_told_otherwise(folder, asked):
    with editing(folder / "generation_config.json") as settings:
        settings.update(temperature=0.3, top_k=7)
    ferrule(f"chat {folder} --prompt cat --top-k 2 --max-model-len 64")
    with editing(folder / "generation_config.json") as settings:
        settings.update(max_new_tokens=5)
    ferrule(f"chat {folder} --prompt cat")
    used = [(params.temperature, params.top_k, params.max_tokens) for _, params in asked]
    assert used == [(0.3, 2, None), (0.3, 7, 5)]


def test_an_answer_is_neither_markup_nor_terminal_commands(saying):
    command = saying("[bold]a[/] :smile:\x1b]0;title\x07\r\x9b2J\t鼠\nb")
    assert ferrule(f"{command} --prompt cat").stdout == "[bold]a[/] :smile:]0;title2J\t鼠\nb\n"


def test_a_conversation_keeps_its_history_and_outlives_an_overflow(saying, asked):
    typed = f"cat\n\n{'x' * 600}\ndog\n/clear\nmat\n"
    result = ferrule(f"{saying('sat')} --system-prompt on", typed=typed)
    assert result.stdout == "sat\n" * 3
    assert "max_model_len=512" in result.stderr and "/clear" in result.stderr
    assert [text for text, _ in asked[2:]] == [
        "<s>[system]on</s>[user]cat</s>[assistant]sat</s>[user]dog</s>[assistant]",
        "<s>[system]on</s>[user]mat</s>[assistant]",
    ]


def test_ctrl_c_stops_only_the_answer(saying, asked, monkeypatch):
    stream = LLM.stream

    def interrupted(*args):
        yield from itertools.islice(stream(*args), 2)
        raise KeyboardInterrupt

    monkeypatch.setattr(LLM, "stream", interrupted)
    command = saying("the cat sat on the mat")
    assert ferrule(command, typed="dog\nmat\n").output == "the cat\n" * 2
    assert "[assistant]the cat</s>[user]mat" in asked[1][0]
    assert ferrule(f"{command} --prompt dog", status=130).output == "the cat\n"


def test_at_a_terminal_it_asks_until_ctrl_d(tiny):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"cat \xff\ndog\n\x04")
    command = [*FERRULE, "chat", tiny, "--max-tokens", "1", "--temperature", "0"]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=300)
    os.close(keyboard)
    os.close(terminal)
    assert result.returncode == 0, result.stderr
    assert (result.stdout + result.stderr).count("> ") == 3
    assert result.stderr.count("cut off") == 2


def test_a_closed_pipe_is_quiet(tiny):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*FERRULE, "chat", tiny, "--prompt", "cat"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    (start_up,) = result.stderr.splitlines()
    assert "on reference" in start_up and result.returncode == 1


class Wide(Linear):
    handles = frozenset({"norm", "bias", "swiglu", "residual"})

    @classmethod
    def refuses(cls, spec):
        return "needs [width] 128" if spec.in_features < 128 else None


def test_doctor_explains_plugins_and_kernels_without_weights(site, folder):
    site.add_hardware("acme", lambda: CpuPlatform(kernels=(Wide,)))
    site.add_hardware("idle", devices=[], reason="no [card]")
    (folder / "model.safetensors").unlink()
    report = json.loads(ferrule(f"doctor --json --model {folder}").stdout)
    assert report["versions"]["ferrule"] == __version__
    assert {p["name"]: (p["chosen"], p["verdict"]) for p in report["plugins"]} == {
        "acme": (True, "has the highest priority of those with a device"),
        "idle": (False, "found no device (no [card])"),
        "reference": (False, "'acme' has a higher priority"),
    }
    assert 0 < report["platform"]["free_bytes"] <= report["platform"]["total_bytes"]
    kernels = {choice["operation"]: choice for choice in report["model"]["kernels"]}
    wide = f"{__name__}.Wide"
    assert kernels["down"]["kernel"] == wide
    assert kernels["qkv"]["refusals"] == {wide: "needs [width] 128"}

    text = " ".join(ferrule(f"doctor --model {folder}").stdout.split())
    assert "no [card]" in text and f"not {wide}: needs [width] 128" in text


@pytest.mark.parametrize(
    ("platform", "flag", "obstacle"),
    [
        (GraphPlatform(), "", None),
        (GraphPlatform(), "--enforce-eager", "enforce_eager is set"),
        (GraphPlatform(kernels=()), "", "AttentionBackend cannot be captured"),
        (CpuPlatform(), "", "no graph backend"),
    ],
)
def test_doctor_says_whether_steps_can_be_graphs(site, tiny, platform, flag, obstacle):
    site.add_platform(platform)
    model = json.loads(ferrule(f"doctor --json --model {tiny} {flag}").stdout)["model"]
    assert model["graphs"] == (obstacle is None)
    assert obstacle is None or obstacle in model["graph_obstacle"]


@pytest.mark.parametrize(
    ("flag", "cause"), [("", "driver is too old"), ("--platform other", "is not available")]
)
def test_doctor_reports_all_it_can_when_no_platform_works(site, monkeypatch, tiny, flag, cause):
    def start():
        raise RuntimeError("the driver is too old")

    site.add_hardware("acme", start)
    monkeypatch.setattr("ferrule.discovery.SUGGESTIONS", {str(tiny): ("a Zeta card", "zeta")})
    result = ferrule(f"doctor --json --model {tiny} {flag}", status=1)
    report = json.loads(result.stdout)
    assert [plugin["name"] for plugin in report["plugins"]] == ["acme", "reference"]
    assert report["platform"] is None and cause in report["error"] and cause in result.stderr
    assert "ferrule-zeta" in report["missing"][0]
    assert "ferrule-zeta" in ferrule(f"doctor {flag}", status=1).stdout


@pytest.fixture
def batches(monkeypatch):
    """Records batches in place of running them, on a clock that only they move.

    A prompt token costs 1 ms, and a step 2 ms.
    """
    seen, clock = [], SimpleNamespace(now=0.0)

    def generate(_llm, prompts, params, use_tqdm):
        seen.append(SimpleNamespace(prompts=prompts, params=params))
        clock.now += (sum(map(len, prompts)) + 2 * max(p.max_tokens for p in params)) / 1000
        return []

    monkeypatch.setattr(LLM, "generate", generate)
    for module in "timing", "suite":
        monkeypatch.setattr(f"ferrule.cli.bench.{module}.perf_counter", lambda: clock.now)
    return seen


def test_latency_counts_the_runs_after_the_warm_up(tiny, batches, tmp_path):
    sizes = "--input-len 10 --output-len 5 --batch-size 4 --num-iters-warmup 2 --num-iters 3"
    result = ferrule(f"bench latency --model {tiny} {sizes} --output-json {tmp_path}/out.json")
    figures = json.loads((tmp_path / "out.json").read_text())
    assert figures["latencies"] == pytest.approx([0.05] * 3)
    assert [figures["avg_latency"], figures["percentiles"]["99"]] == pytest.approx([0.05] * 2)
    assert "Avg latency: 0.050000 seconds" in result.stdout
    assert len({tuple(prompt) for batch in batches for prompt in batch.prompts}) == 5 * 4


def test_throughput_counts_the_tokens_in_and_out(tiny, batches, tmp_path):
    sizes = "--prefix-len 8 --input-len 2 --output-len 50 --num-prompts 10 --n 2"
    ferrule(f"bench throughput --model {tiny} {sizes} --output-json {tmp_path}/out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == pytest.approx(
        {
            "elapsed_time": 0.2,
            "num_requests": 10,
            "total_num_tokens": 1100,
            "requests_per_second": 50,
            "tokens_per_second": 5500,
        }
    )
    assert len({tuple(prompt[:8]) for prompt in batches[0].prompts}) == 1


def test_the_suite_works_out_each_figure(folder, batches):
    with editing(folder / "config.json") as settings:
        settings["max_position_embeddings"] = 16384
    lines = ferrule(f"bench suite {folder} --json --seed 3 --hf-token secret").stdout.splitlines()
    rows = [json.loads(line) for line in lines]
    mixed = batches[-3]
    lengths = [params.max_tokens for params in mixed.params]
    rate = 1000 * sum(lengths) / (sum(map(len, mixed.prompts)) + 2 * max(lengths))
    assert {row["workload"]: row["value"] for row in rows} == pytest.approx(
        {
            "start": 0.02,
            **dict.fromkeys(["decode-1", "decode-8", "decode-64", "decode-long"], 2),
            "prefill-128": 130,
            "prefill-8192": 8194,
            **dict.fromkeys(["mixed", "mixed-top-p"], rate),
            "shared-prefix": 1000 * 128 * 128 / (128 * 4128 + 256),
        },
        abs=1e-3,
    )
    assert (len(lengths), mixed.params[0].top_k, mixed.params[0].top_p) == (256, 50, 0.9)
    assert rows[0]["options"] == {"seed": 3}


def test_the_suite_runs_what_fits_the_model(folder):
    (folder / "model.safetensors").unlink()
    result = ferrule(f"bench suite {folder} --only prefill-8192,prefill-128", status=1)
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["start", "prefill-128"]
    assert "prefill-8192" in result.stderr and "max_model_len is 512" in result.stderr
