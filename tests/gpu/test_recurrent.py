import pytest
import torch

from ferrule import LLM, SamplingParams, testing
from ferrule.backend import Recurrent
from ferrule.discovery import Plugins
from ferrule.models.choice import Chooser
from ferrule_gpu import recurrent_tiles
from ferrule_gpu.recurrent import GpuRecurrent
from tests.gpu import rig
from tests.gpu.recurrent_rig import MODELS, Model, RecurrentPair, recurrent_spec
from tests.support import accuracy, tiny_checkpoint
from tests.support.families import NATIVE

# With so few heads one cancelling score can be most of a row, which Mamba 2 has only to the
# precision of bfloat16. Its small cases are in float16, whose tolerance is eight times as tight.
FP16 = torch.float16
DELTA = Model(recurrent_spec(2, 1, 16, 32, "delta norm"))
MAMBA = Model(recurrent_spec(2, 1, 32, 32, "conv_bias", dtype=FP16))
both_rules = pytest.mark.parametrize("model", [DELTA, MAMBA], ids=["delta", "mamba"])
CHUNKED = ["prepare_keys", "prepare_heads", "scan"]


def check(pair, counts, **options):
    assert pair.error(counts, **options) < 1.5 * rig.TOLERANCE[pair.spec.dtype], counts


def test_a_step_launches_only_what_its_requests_need(launched):
    model = Model(recurrent_spec(1, 1, 16, 128, "delta norm"))
    pair = RecurrentPair(model, rig.platform(), [8, 8])
    for counts, kernels in [
        ({"a": 3}, [*CHUNKED, "finish_heads"]),
        ({"a": 2, "b": 1}, [*CHUNKED, "advance", "finish_heads"]),
        ({"a": 1}, ["advance"]),
    ]:
        launched.clear()
        check(pair, counts)
        assert launched == kernels
    assert not pair.kernel.platform.launcher.counters.any()


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (Model(recurrent_spec(2, 1, 16, 32, "delta conv_bias", conv=3)), "sm_90"),
        (Model(recurrent_spec(1, 1, 16, 16, "norm", conv=1, dtype=FP16)), "sm_86"),
        (Model(recurrent_spec(1, 1, 16, 16, "delta norm", conv=5, dtype=FP16)), "sm_80"),
        (Model(recurrent_spec(1, 1, 128, 32, "conv_bias", dtype=FP16), lender=(1, 48)), "sm_90"),
    ],
    ids=["no norm", "no history", "long history", "parts across blocks"],
)
def test_requests_go_on_in_place_or_from_a_checkpoint(model, target):
    pair = RecurrentPair(model, rig.platform(target), [128] * 3)
    check(pair, {"a": 2})
    pair.steps.share("b", "a", 2)
    check(pair, {"a": 1, "b": 2}, moved="ab")
    check(pair, {"a": 65, "b": 1, "c": 1}, padded=True)
    check(pair, {"a": 1, "b": 1, "c": 1}, padded=True, moved="c")
    check(pair, {"c": 2})


def test_programs_come_back_for_prompts_that_the_grid_has_no_room_for():
    pair = RecurrentPair(
        Model(recurrent_spec(1, 1, 16, 128, "delta norm")), rig.platform(), [8] * 6
    )
    check(pair, dict(enumerate([2, 5, 3, 2, 4, 3])))


def test_heads_stay_whole_when_there_are_too_few_counters(monkeypatch):
    monkeypatch.setattr(recurrent_tiles, "MAX_COUNTERS", 3)
    pair = RecurrentPair(DELTA, rig.platform(), [8, 8])
    pair.kernel.platform.launcher.counters += 5  # so that none could be used
    for _ in range(2):
        check(pair, {"a": 1, "b": 1})


@both_rules
def test_a_token_that_wipes_the_state_leaves_the_later_ones_exact(model):
    def wipe(x):
        times = model.spec.conv_width + model.spec.heads * model.spec.value_size
        x[3, times : times + model.spec.heads] = 1e3

    pair = RecurrentPair(model, rig.platform(), [128], log_rates=(-2, 8))
    check(pair, {"a": 70}, edit=wipe)
    check(pair, {"a": 1})


@both_rules
def test_one_token_over_and_over_with_no_decay(model):
    """Equal keys are the worst case for the inverse, and make roundings add up."""

    def repeat(x):
        x[0, -model.spec.heads :] = 3
        x[1:] = x[0]

    pair = RecurrentPair(model, rig.platform(), [256], log_rates=(-20, -9))
    check(pair, {"a": 130}, edit=repeat)
    check(pair, {"a": 1})


def test_other_sizes_go_to_the_reference():
    chooser = Chooser(rig.platform())
    assert chooser.choose("", Recurrent, [DELTA.spec]) is GpuRecurrent
    assert chooser.choose("", Recurrent, [recurrent_spec(2, 1, 96, 64, "")]) is Recurrent


@pytest.mark.long
def test_the_conformance_suite_passes():
    report = testing.check(rig.platform(), only=["recurrent"], timed=False)
    assert [(r.kernel, r.status) for r in report.results] == [
        ("ferrule_gpu.recurrent.GpuRecurrent", "passed")
    ], report.failure


@pytest.mark.long
@pytest.mark.parametrize("target", ["sm_90", "sm_86"])
@pytest.mark.parametrize("name", MODELS)
def test_published_sizes_are_right(name, target, launched):
    """Without a card it has a few of the heads, and fewer tokens and requests."""
    model, prompt, batch = MODELS[name], 2100, 40
    if not rig.ON_GPU:
        model, prompt, batch = model.with_heads(4), 70, 3
    pair = RecurrentPair(model, rig.platform(target), [prompt + 8] + [128] * batch)
    everyone = dict.fromkeys(range(batch + 1), 1)
    check(pair, {0: prompt})
    check(pair, {0: 1})
    check(pair, everyone | {i: 2 * i for i in range(2, batch + 1, 3)}, padded=True)
    check(pair, everyone, padded=True, moved=[0, 2])
    check(pair, everyone)
    assert set(launched) >= {*CHUNKED, "advance"}


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid"])
def test_a_hybrid_model_is_as_accurate_as_transformers(tmp_path, monkeypatch, family, launched):
    monkeypatch.setattr(Plugins, "start", lambda _: rig.platform())
    folder = tiny_checkpoint(tmp_path, family, **NATIVE[family])
    llm = LLM(folder, dtype=torch.bfloat16, max_num_batched_tokens=96, kv_cache_memory_bytes=2**22)
    tokens = torch.randint(3, 300, (120,)).tolist()
    params = SamplingParams(max_tokens=3, ignore_eos=True, logprobs=5)
    outputs = llm.generate([tokens[:1], tokens[:110], tokens[-5:]], params, use_tqdm=False)
    assert set(launched) >= {*CHUNKED, "advance"}
    ours, theirs = accuracy.errors(folder, outputs, torch.bfloat16, rig.DEVICE)
    assert ours < 1.5 * theirs
