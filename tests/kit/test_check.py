"""The conformance suite passes a sound plugin, and blames the right part of a faulty one."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from ferrule import testing
from ferrule.backend import Linear, LinearSpec, Norm
from ferrule.cli import app
from tests.kit import acme
from tests.support import editing, tiny_checkpoint
from tests.support.plugins import CpuPlatform
from tests.support.static import StaticAttention


def statuses(report):
    return {(r.operation, r.kernel.rpartition(".")[2]): r.status for r in report.results}


def failed(report):
    return {result.operation for result in report.results if result.status == "failed"}


def command(*arguments):
    return CliRunner().invoke(app, ["plugin", "check", *map(str, arguments)])


def test_a_sound_plugin_passes_on_its_own_kernels():
    report = testing.check(acme.Acme())
    assert report.failure is None
    assert set(statuses(report).values()) == {"passed"}
    ours = {r.operation: r for r in report.results if r.kernel.startswith(acme.__name__)}
    assert ours.keys() == {"attention", "sampler", "linear", "norm", "graphs"}
    assert all(r.cases >= 20 and r.error <= r.tolerance < 0.06 for r in ours.values())
    assert {r.operation for r in report.results if r.speedup} == ours.keys() - {"graphs"}
    models = [result for result in report.results if result.operation == "model"]
    assert [r.note for r in models] == ["AcmeAttention, AcmeSampler, AcmeLinear, AcmeNorm"] * 5


@pytest.mark.parametrize(
    ("fault", "part", "complaint"),
    [
        ("RoPE pairs neighbours", "attention", "one prompt: the error is"),
        ("the mask is off by one", "attention", "one prompt: the error is"),
        ("the window is one too wide", "attention", "window=70, one prompt"),
        ("a padding row writes", "attention", "the error is"),
        ("unwritten slots are read", "attention", "the error is inf"),
        ("blocks behind the window are read", "attention", "the error is inf"),
        ("the sampler shuns the tail", "sampler", "temperatures: the error is"),
        ("top-k keeps one too many", "sampler", "filtered out"),
        ("the sampler ignores its seed", "sampler", "other tokens"),
        ("a ragged tile is dropped", "linear", "rows=67"),
        ("the input is overwritten", "linear", "changed its input"),
        ("a reload is ignored", "norm", "rows=1:"),
        ("eps is fixed", "norm", "rows=3:"),
        ("a kernel raises", "norm", "RuntimeError: illegal address"),
        ("a rank counts itself twice", "communicator", "all_reduce"),
    ],
)
def test_a_planted_fault_is_caught(fault, part, complaint):
    report = testing.check(acme.Acme(fault), only=[part], timed=False)
    assert failed(report) == {part}
    assert complaint in report.failure
    assert acme.__name__ in report.failure


@pytest.mark.parametrize(
    ("fault", "blamed"),
    [
        ("a graph's lengths are stale", {"graphs"}),
        ("no capture succeeds", {"graphs"}),
        ("RoPE pairs neighbours", {"model"}),
    ],
)
def test_graphs_are_blamed_only_for_their_own_faults(fault, blamed):
    assert failed(testing.check(acme.Acme(fault), only=["models"])) == blamed


def test_a_recording_that_keeps_a_host_value_is_caught():
    sound = testing.check(acme.recording(StaticAttention), only=["models"])
    assert statuses(sound)["graphs", "TapedGraphs"] == "passed"
    assert "graphs" in failed(testing.check(acme.recording(acme.HostReading), only=["models"]))


def test_one_graph_is_replayed_with_changing_lengths_and_padding():
    platform, seen = acme.recording(StaticAttention), {}

    def watch(step):
        seen.setdefault(step.shape, set()).add(tuple(step.host.lengths))
        return contextlib.nullcontext()

    platform.graphs.watch = watch
    testing.check(platform, only=["models"])
    eights = next(v for shape, v in seen.items() if shape.decode and shape.requests == 8)
    assert len({lengths[-1] for lengths in eights}) > 1  # the last dummy's counts the dummies
    assert any(not shape.decode for shape in seen)


def test_graphs_that_no_model_can_use_are_unchecked():
    report = testing.check(acme.Acme(kernels=()), only=["models"])
    assert statuses(report)["graphs", "AcmeGraphs"] == "unchecked"
    assert "AttentionBackend cannot be captured" in report.result("graphs", acme.AcmeGraphs).note


class Shadowed(Linear):
    handles = frozenset({"norm", "bias", "swiglu", "residual"})

    def matmul(self, x):
        return super().matmul(x) * 1.1


class Choosy(Linear):
    handles = frozenset(LinearSpec.__dataclass_fields__)

    @classmethod
    def refuses(cls, spec):
        return "needs 7,168 inputs"


def test_every_class_is_tried_and_one_that_takes_nothing_is_unchecked():
    platform = acme.Acme(kernels=(Choosy, acme.AcmeLinear, Linear, Shadowed))
    report = testing.check(platform, only=["linear"], timed=False)
    assert statuses(report) == {
        ("linear", "Choosy"): "unchecked",
        ("linear", "AcmeLinear"): "passed",
        ("linear", "Linear"): "passed",
        ("linear", "Shadowed"): "failed",
    }
    assert report.result("linear", Choosy).note == "took no case: needs 7,168 inputs"


class Narrow(Norm):
    def __call__(self, x):
        return super().__call__(x).bfloat16().to(x.dtype)


@pytest.mark.parametrize(
    ("dtype", "passes"), [(torch.bfloat16, True), (torch.float16, False), (torch.float32, False)]
)
def test_the_tolerance_follows_the_dtype(dtype, passes):
    report = testing.check(CpuPlatform(kernels=(Narrow,), dtypes=(dtype,)), only=["norm"])
    assert (report.failure is None) == passes


def test_what_kernels_return_while_compiling_is_not_judged():
    platform, rehearsed = acme.Acme(), []

    @contextlib.contextmanager
    def compiling():
        platform.fault = "a kernel raises"
        yield
        rehearsed.append(True)
        platform.fault = None

    platform.compiling = compiling
    assert testing.check(platform, only=["norm"]).failure is None
    assert rehearsed


def test_the_suite_is_repeatable_and_leaves_the_callers_random_numbers_alone():
    before = torch.get_rng_state()
    first = testing.check(acme.Acme(), only=["linear"], timed=False)
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(1)
    assert first == testing.check(acme.Acme(), only=["linear"], timed=False)


def test_the_command_prints_a_table(site):
    result = command(site.add_platform(acme.Acme()), "--only", "norm")
    header, row, *_, summary = result.stdout.splitlines()
    assert result.exit_code == 0
    assert {"operation", "kernel", "error", "speed-up"} < set(header.split())
    assert row.split()[:2] == ["norm", "AcmeNorm"]
    assert row.split()[-2].endswith("x")
    assert summary == "acme: 2 passed, 0 failed, 0 unchecked"  # the reference takes the spans


def test_a_failure_gives_valid_json_and_status_1(site):
    site.add_platform(acme.Acme("unwritten slots are read"))
    result = command("--only", "attention", "--only", "norm", "--no-timing", "--json")
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert result.exit_code == 1
    assert report["platform"] == "acme"
    rows = [(row["operation"], row["status"], row["speedup"]) for row in report["results"]]
    # Each is followed by the reference, which takes the features that it does not handle.
    assert rows == [("norm", "passed", None)] * 2 + [
        ("attention", s, None) for s in ("failed", "passed")
    ]
    assert report["failure"] in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nope", "platform 'nope' is not available"),
        ("--only nope", "no part 'nope': use embedding, "),
        ("--model /nowhere", "/nowhere is not a folder"),
        ("--model m --only norm", "leave out --only"),
        ("--dtype float16", "leave out --dtype"),
    ],
)
def test_bad_arguments_are_refused(site, arguments, message):
    result = command(*arguments.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


class Clipping(Linear):
    """Right on the suite's random weights, but not on a model's outliers."""

    handles = frozenset({"norm", "bias", "swiglu", "residual"})

    def pack(self, weights):
        return weights | {"weight": weights["weight"].clamp(-2, 2)}


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_shows_the_first_layer_that_departs(site, tmp_path, tied):
    tiny_checkpoint(tmp_path, "qwen3", num_hidden_layers=4, tie_word_embeddings=tied)
    site.add_platform(acme.Acme(kernels=(acme.AcmeAttention, Clipping)))
    assert command("--model", tmp_path).exit_code == 0

    with editing(tmp_path / "model.safetensors") as tensors:
        tensors["model.layers.2.mlp.down_proj.weight"][5, 7] = 30
        tensors["model.layers.3.self_attn.q_proj.weight"][5, 7] = 30
    result = command("--model", tmp_path, "--dtype", "float32", "--json")
    rows = json.loads(result.stdout)["results"]
    assert result.exit_code == 1
    assert f"first to fail is down ({__name__}.Clipping), layer 2, the prompt" in result.stderr
    assert [row["operation"] for row in rows if row["status"] == "failed"] == ["qkv", "down"]


def test_a_model_shows_a_damaged_cache(tiny):
    report = testing.check_model(acme.Acme("a padding row writes"), tiny)
    assert failed(report) == {"attention"}
    assert "layer 0" in report.failure


def test_a_model_is_followed_in_its_quantised_format(tiny):
    report = testing.check_model(acme.Acme(), tiny, quantization="int4")
    kernels = {result.operation: result.kernel for result in report.results}
    assert report.failure is None and kernels["qkv"] == "ferrule.backend.linear.Linear"


RANK = """
import sys
import torch.distributed as dist
from ferrule import testing
from ferrule.backend import Platform

rank, path = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
platform = Platform("two", "cpu")
sound = testing.check(platform, only=["communicator"])
assert (sound.failure, sound.results[0].cases) == (None, 12 + 3 * rank), sound

class Backwards(platform.communicator):
    def all_gather(self, x):
        return super().all_gather(x).roll(len(x), 0)

platform.communicator = Backwards
assert "all_gather" in testing.check(platform, only=["communicator"]).failure
dist.destroy_process_group()
"""


def test_two_ranks_check_their_communicator(tmp_path):
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, r, tmp_path / "store"]) for r in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
