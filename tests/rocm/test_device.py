"""Starting the platform, over a stand-in for `torch.cuda`."""

import sys
from types import SimpleNamespace

import pytest
import torch

from ferrule_gpu.graphs import StreamGraphs
from ferrule_gpu.linear import GpuLinear
from ferrule_gpu.native import NativeLinear
from ferrule_rocm import ferrule_platform
from ferrule_rocm.instinct import HipGraphs
from tests.support import greedy, random_prompts, start
from tests.support.graphs import GraphPlatform, TapedGraphs


@pytest.fixture
def start_on(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "ferrule_rocm._native", None)

    def start_on(architecture):
        card, selected = {"gcnArchName": architecture, "multi_processor_count": 104}, []
        cuda = SimpleNamespace(
            init=lambda: None,
            set_device=selected.append,
            get_device_properties=lambda rank: SimpleNamespace(name="Card", **card),
        )
        version = SimpleNamespace(hip="7.1")
        fake = SimpleNamespace(version=version, cuda=cuda, device=lambda *_: torch.device("cpu"))
        monkeypatch.setattr("ferrule_rocm.device.torch", fake)
        platform = ferrule_platform(rank=3)
        assert selected == [3]
        assert (platform.name, platform.collective_backend) == ("rocm", "nccl")
        return platform

    return start_on


@pytest.fixture
def hip_graphs(monkeypatch):
    monkeypatch.setattr(StreamGraphs, "__init__", lambda self, device: None)
    monkeypatch.setattr(StreamGraphs, "max_tokens", TapedGraphs.max_tokens)
    return HipGraphs(torch.device("cpu"))


@pytest.mark.parametrize(
    ("architecture", "lds_bytes"),
    [("gfx90a:sramecc+:xnack-", 65_536), ("gfx942:sramecc+:xnack-", 65_536), ("gfx950", 163_840)],
)
def test_an_instinct_card_gets_kernels_and_graphs(start_on, hip_graphs, architecture, lds_bytes):
    platform = start_on(architecture)
    target = platform.launcher.target
    assert (target.processors, target.shared_bytes, target.warp_size) == (104, lds_bytes, 64)
    assert GpuLinear in platform.kernels
    assert isinstance(platform.graph_backend(), HipGraphs)


@pytest.mark.parametrize("architecture", ["gfx908:sramecc+:xnack-", "gfx1100"])
def test_another_card_runs_the_references_and_says_so(start_on, architecture):
    platform = start_on(architecture)
    assert not platform.kernels
    assert platform.graph_backend() is None
    assert f"The Card is {architecture.split(':')[0]}, so it runs plain torch" in platform.notes[0]


def test_a_user_who_may_not_open_the_device_is_told_how(start_on, monkeypatch):
    monkeypatch.setattr("os.access", lambda *_: False)
    with pytest.raises(RuntimeError, match="groups render and video"):
        start_on("gfx942")


@pytest.mark.parametrize(
    ("built", "runtime", "note"),
    [
        (True, "/torch/lib/libamdhip64.so", "are in use"),
        (True, "/opt/rocm/lib/libamdhip64.so.6.4", "another ROCm than torch's"),
        (False, "/torch/lib/libamdhip64.so", "were not built"),
    ],
)
def test_the_native_kernels_serve_only_if_they_can(
    start_on, machine, monkeypatch, built, runtime, note
):
    native = SimpleNamespace(architecture=lambda: 0) if built else None
    monkeypatch.setitem(sys.modules, "ferrule_rocm._native", native)
    with (machine.root / "proc/self/maps").open("a") as maps:
        maps.write(f"7f20-7f30 r--p 0000 08:01 13 {runtime}\n")
    platform = start_on("gfx942")
    assert note in platform.notes[0]
    assert (NativeLinear in platform.kernels) == (note == "are in use")


def test_a_step_runs_once_before_it_is_captured(hip_graphs, monkeypatch):
    events = []
    monkeypatch.setattr(StreamGraphs, "capture", lambda *_: events.append("capture"))
    hip_graphs.capture(events.append, "step")
    assert events == ["step", "capture"]


@pytest.mark.parametrize("allowed", [100, 1, 0])
def test_answers_are_the_same_whether_captures_succeed_or_fail(
    tiny, site, hip_graphs, monkeypatch, caplog, allowed
):
    taped = TapedGraphs()

    def capture(self, run, step):
        if len(taped.captured) == allowed:
            raise RuntimeError("HIP error: operation not permitted when stream is capturing")
        return taped.capture(run, step)

    def answers(platform):
        params = [greedy(count) for count in (3, 6, 9)]
        outputs = start(tiny, platform=platform).generate(random_prompts(5, 20, 9), params)
        return [output.outputs[0].token_ids for output in outputs]

    monkeypatch.setattr(StreamGraphs, "capture", capture)
    assert answers(site.add_platform(GraphPlatform(hip_graphs))) == answers("reference")
    assert bool(taped.replayed) == (allowed > 0)
    assert ("run eagerly" in caplog.text) == (allowed < 100)
