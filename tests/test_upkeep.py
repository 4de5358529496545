"""Sleeping, waking, new weights, and weights that live on the host."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ferrule import FerruleError
from tests.support import greedy, internals, joined, random_prompts, start, tiny_checkpoint, trained
from tests.support.adapters import adapter
from tests.support.families import row_checkpoint
from tests.support.graphs import GraphPlatform
from tests.support.quantised import quantised_checkpoint, source_checkpoint

PROMPTS, PARAMS = random_prompts(40, 5), greedy(5)
Q, K = (f"model.layers.1.self_attn.{x}_proj.weight" for x in "qk")
OPTIONS = [
    {},
    {"quantization": "int4", "kv_cache_dtype": "int8"},
    {"cpu_offload_gb": 2e-4, "quantization": "fp8"},
]


def answers(llm, **more):
    outputs = llm.generate(PROMPTS, PARAMS, use_tqdm=False, **more)
    return [(x.outputs[0].token_ids, x.outputs[0].cumulative_logprob) for x in outputs]


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def newer(tiny, tmp_path_factory):
    return trained(tiny, tmp_path_factory.mktemp("newer") / "model")


def bytes_held(llm):
    model = internals.worker(llm).model
    caches = [x for op in model.operations() for x in getattr(op.kernel, "cache", ())]
    return sum(x.untyped_storage().nbytes() for x in (*model.tensors(), *caches))


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("options", OPTIONS)
def test_it_frees_all_in_its_sleep_and_wakes_the_same(tiny, any_platform, level, options):
    llm = start(tiny, platform=any_platform, **options)
    before, held = answers(llm), bytes_held(llm)
    for _ in range(2):
        llm.sleep(level)
        llm.sleep(level)
        assert llm.is_sleeping() and bytes_held(llm) == 0
        with pytest.raises(FerruleError, match="asleep: call wake_up"):
            answers(llm)
        llm.wake_up()
        assert not llm.is_sleeping() and bytes_held(llm) == held
        assert answers(llm) == before


@pytest.mark.parametrize("row", ["qwen3_next", "deepseek_v3", "gpt_oss", "gpt2", "phimoe"])
def test_other_kinds_of_model_sleep_and_take_new_weights(tmp_path, row):
    model = row_checkpoint(tmp_path / "model", row)
    llm, new = (
        start(model, enable_return_routed_experts=row != "gpt2"),
        trained(model, tmp_path / "new"),
    )
    before = answers(llm)
    for level in 1, 2:
        llm.sleep(level)
        llm.wake_up()
        assert answers(llm) == before
    llm.update_weights(new)
    assert answers(llm) == answers(start(new)) != before


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("form", ["folder", "mapping", "iterator"])
def test_after_an_update_it_is_as_a_fresh_engine_with_no_new_graph(
    tiny, newer, site, form, options
):
    platform = GraphPlatform()
    options = options | {"platform": site.add_platform(platform)}
    expected = answers(start(newer, **options))
    llm = start(tiny, **options)
    assert answers(llm) != expected
    captured, tensors = len(platform.graphs.captured), tensors_of(newer)
    llm.update_weights(
        {"folder": newer, "mapping": tensors, "iterator": iter(tensors.items())}[form]
    )
    assert answers(llm) == expected
    assert len(platform.graphs.captured) == captured


def test_a_trainer_s_round(tiny, newer):
    """It starts on random weights, and sends its own a layer at a time while the cache sleeps."""
    llm, tensors = start(tiny, load_format="dummy"), tensors_of(newer)
    llm.sleep(level=2)
    with pytest.raises(FerruleError, match="first call wake_up"):
        llm.update_weights(tensors)
    with pytest.raises(FerruleError, match="weights must wake before"):
        llm.wake_up(["kv_cache"])
    llm.wake_up(["weights"])
    first = {name: tensors.pop(name) for name in list(tensors) if "layers.0" in name}
    with pytest.raises(FerruleError, match="has no tensors"):
        llm.update_weights(iter(()))
    llm.update_weights(first)
    llm.wake_up(["kv_cache"])
    with pytest.raises(FerruleError, match="lacks some of its weights"):
        answers(llm)
    llm.update_weights(tensors)
    assert answers(llm) == answers(start(newer))


def test_one_tensor_takes_the_rest_of_its_layer_from_the_checkpoint(llm, tiny, tmp_path):
    new = trained(tiny, tmp_path / "new", [Q])
    llm.update_weights({Q: tensors_of(new)[Q]})
    assert answers(llm) == answers(start(new))
    llm.update_weights({K: tensors_of(new)[K]})
    assert answers(llm) == answers(start(new))
    llm.collective_rpc("reload_weights")
    assert answers(llm) == answers(start(tiny))


@pytest.mark.parametrize("row", ["llama", "mixtral", "qwen3_next", "granitemoe", "deepseek_v3"])
def test_a_trainer_s_parameters_come_one_at_a_time_round_after_round(tmp_path, row):
    model = row_checkpoint(tmp_path / "model", row)
    llm, new = start(model), trained(model, tmp_path / "new")
    for folder in new, model:
        for pair in AutoModelForCausalLM.from_pretrained(folder).state_dict().items():
            llm.update_weights([pair])
        assert answers(llm) == answers(start(folder))


@pytest.mark.parametrize("gone", [False, True])
def test_nothing_is_taken_from_a_checkpoint_that_has_changed(folder, tiny, newer, gone):
    llm = start(folder)
    shutil.rmtree(folder) if gone else shutil.copytree(newer, folder, dirs_exist_ok=True)
    llm.update_weights({Q: tensors_of(tiny)[Q]})
    with pytest.raises(FerruleError, match=f"lacks some of its weights, such as {K}"):
        answers(llm)
    llm.update_weights(tensors_of(tiny))
    assert answers(llm) == answers(start(tiny))


def test_a_folder_may_be_in_another_dtype_but_not_another_format(tmp_path):
    source = source_checkpoint(tmp_path / "source", "qwen2")
    old, new, other = (
        quantised_checkpoint(tmp_path / name, name, source, dtype).quantised
        for name, dtype in [
            ("gptq-asym", torch.float32),
            ("gptq-v2", torch.half),
            ("awq-32", torch.half),
        ]
    )
    llm, norm = start(old, dtype="auto"), "model.layers.0.input_layernorm.weight"
    llm.update_weights(new)
    llm.update_weights({norm: tensors_of(new)[norm]})
    assert answers(llm) == answers(start(new))
    with pytest.raises(FerruleError, match=r"group=32.* but the engine's is"):
        llm.update_weights(other)


def test_a_checkpoint_s_cache_scales_do_not_outlive_its_weights(tmp_path):
    source = source_checkpoint(tmp_path / "source", "qwen2")
    llm = start(quantised_checkpoint(tmp_path, "ct-fp8-kv", source).quantised, kv_cache_dtype="fp8")
    llm.update_weights(tensors_of(source))
    assert answers(llm) == answers(start(source, quantization="fp8", kv_cache_dtype="fp8"))


def test_a_quantised_engine_takes_either_kind_of_checkpoint(tmp_path):
    source = source_checkpoint(tmp_path / "source", "qwen3_moe")
    old, _ = quantised_checkpoint(tmp_path / "a", "ct-fp8-channel-dynamic", source)
    new, twin = quantised_checkpoint(
        tmp_path / "b", "ct-fp8-channel-dynamic", trained(source, tmp_path / "t")
    )
    expected = answers(start(new))
    for weights in new, tensors_of(new), twin, tensors_of(twin):
        llm = start(old)
        llm.update_weights(weights)
        for (tokens, score), wanted in zip(answers(llm), expected, strict=True):
            assert (tokens, score) == (wanted[0], pytest.approx(wanted[1], abs=1e-3))
    (tensors := tensors_of(new))[K].view(torch.uint8)[0, 0] = 0xFF
    with pytest.raises(FerruleError, match="not finite"):
        llm.update_weights(tensors)


def test_adapters_are_there_after_an_update_and_a_sleep(tiny, newer, tmp_path):
    lora, llm = adapter(tmp_path, tiny), start(tiny, enable_lora=True)
    answers(llm, lora_request=lora)
    expected = answers(start(newer, enable_lora=True), lora_request=lora)
    llm.update_weights(tensors_of(newer))
    assert answers(llm, lora_request=lora) == expected
    llm.sleep()
    llm.wake_up()
    assert answers(llm, lora_request=lora) == expected


def test_a_request_goes_on_under_the_new_weights(llm, newer):
    stream = llm.stream(PROMPTS[0], greedy(8))
    early = [next(stream) for _ in range(3)]
    llm.update_weights(newer)
    tokens = joined([*early, *stream])[0].outputs[0].token_ids
    fresh = start(newer).generate(PROMPTS[0] + tokens[:3], greedy(5))
    assert tokens[3:] == fresh[0].outputs[0].token_ids and internals.holds_nothing(llm)


def test_sleep_aborts_a_stream(llm):
    stream = llm.stream(PROMPTS[0], greedy(8))
    next(stream)
    llm.sleep()
    assert [x.outputs[0].finish_reason for x in stream] == ["abort"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: {K: x[K][:-1]}, "k_proj.* calls for"),
        (lambda x: {K: x[K] * torch.nan}, "qkv of layer 1 is not finite"),
        (lambda x: {K: x[Q], Q: x[K]}, r"calls for \d+ \+ \d+ \+ \d+ rows"),
        (lambda x: {"model.norm.weight": torch.ones(8, 8)}, r"is \(8, 8\)"),
        (lambda x: {K: x[K].int()}, "torch.int32"),
        (lambda x: {K: x[K].tolist()}, "must be a name, with a tensor"),
        (lambda x: {f"module.{K}": x[K]}, f"has no tensor module.{K}"),
    ],
)
def test_bad_tensors_leave_the_old_weights_serving(llm, newer, fault, message):
    before, tensors = answers(llm), tensors_of(newer)
    with pytest.raises(FerruleError, match=message):
        llm.update_weights(tensors | fault(tensors))
    llm.reset_prefix_cache()
    assert answers(llm) == before


def test_another_model_s_folder_is_refused(llm, tmp_path):
    other = tiny_checkpoint(tmp_path, rms_norm_eps=0.1)
    with pytest.raises(FerruleError, match=r"another model.*layer 0's qkv differs"):
        llm.update_weights(other)


@pytest.mark.parametrize("was_patched", [False, True])
def test_an_update_that_breaks_off_never_serves(llm, tiny, newer, monkeypatch, was_patched):
    if was_patched:
        llm.update_weights(tensors_of(tiny))
    before, kernel = answers(llm), internals.worker(llm).model.layers[1][1].down.kernel

    def interrupt(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(kernel, "load", interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(newer)
    if was_patched:  # so no checkpoint has the old weights
        with pytest.raises(FerruleError, match="an update that failed"):
            answers(llm)
        llm.update_weights(tiny)
    assert answers(llm) == before


@pytest.mark.parametrize("row", ["llama", "qwen2_moe"])
@pytest.mark.parametrize("share", [0.3, 5])
def test_offloading_changes_only_where_the_weights_are(tmp_path, any_platform, row, share):
    model = row_checkpoint(tmp_path, row, num_hidden_layers=8)
    plain = start(model, platform=any_platform)
    whole = internals.worker(plain).model.weight_bytes
    llm = start(model, platform=any_platform, cpu_offload_gb=share * whole / 2**30)
    assert answers(llm) == answers(plain)
    assert sum(x.nbytes for x in internals.worker(llm).model.tensors()) < 0.9 * whole
