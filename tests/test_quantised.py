"""Quantised checkpoints, against their dequantised twins in transformers."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule import FerruleError
from ferrule.backend import Experts, Format, Linear
from ferrule.models.quantisation.rounding import narrow
from tests.support import Oracle, editing, greedy, internals, random_prompts, start
from tests.support.families import row_checkpoint
from tests.support.quantised import CASES, quantised_checkpoint, source_checkpoint


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return functools.cache(lambda row: source_checkpoint(tmp_path_factory.mktemp(row), row))


@pytest.fixture
def pair(source, tmp_path):
    return lambda name, row="qwen2", **more: quantised_checkpoint(
        tmp_path, name, source(row), **more
    )


def check(llm, twin):
    params = greedy(3, prompt_logprobs=2)
    Oracle(twin).check(llm.generate(random_prompts(19, 4), params, use_tqdm=False), params)


def formats(llm):
    """Of the products within layers, by operation."""
    operations = internals.worker(llm).model.operations()
    within = (op for op in operations if op.interface in (Linear, Experts) and op.layer is not None)
    return {op.name: op.spec.format for op in within}


def bytes_held(llm):
    return sum({x.data_ptr(): x.nbytes for x in internals.worker(llm).model.tensors()}.values())


class Tensors(dict):
    """Those of a folder's one file, which is saved again on leaving."""

    def __init__(self, folder):
        [self._path] = folder.glob("*.safetensors")
        super().__init__({name: x.clone() for name, x in load_file(self._path).items()})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        save_file(dict(self), self._path)
        for path in self._path.parent.glob("*.index.json"):
            path.write_text(json.dumps({"weight_map": dict.fromkeys(self, self._path.name)}))


@pytest.mark.parametrize(("name", "row"), CASES)
def test_a_checkpoint_stays_packed_and_gives_what_its_twin_does(name, row, pair, caplog):
    quantised, twin = pair(name, row)
    llm = start(quantised)
    check(llm, twin)
    found = formats(llm)
    assert all(found.values()) or ((name, row) == ("mxfp4", "gpt_oss") and found["experts"])
    assert bytes_held(llm) == internals.worker(llm).model.weight_bytes
    assert "no use for" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_modelslim_saves_its_scales_by_the_dtype_of_the_model(dtype, pair):
    quantised, twin = pair("modelslim-static", dtype=dtype)
    check(start(quantised), twin)


@pytest.mark.parametrize(("name", "row"), [("gptq-desc-act", "qwen3_moe"), ("mxfp4", "gpt_oss")])
def test_random_weights_take_the_format_of_the_config(name, row, pair):
    quantised, _ = pair(name, row)
    real, dummy = start(quantised), start(quantised, load_format="dummy")
    assert formats(dummy) == formats(real)
    assert dummy.generate([5, 6], greedy(2))[0].outputs[0].finish_reason == "length"


def test_the_tensors_decide_what_is_quantised(pair):
    """One projection of three is not, so they are all widened."""
    quantised, twin = pair("fp8-block")
    with Tensors(quantised) as tensors:
        for module in "self_attn.k_proj", "mlp.down_proj":
            for layer in range(2):
                name = f"model.layers.{layer}.{module}.weight"
                tensors[name] = Tensors(twin)[name]
                del tensors[f"{name}_scale_inv"]
    llm = start(quantised)
    check(llm, twin)
    assert [name for name, form in formats(llm).items() if form] == ["out", "gate_up"]


def test_a_bias_that_smoothing_gave_a_norm_is_not_lost(pair):
    """The norm's output is shifted, and the biases after it take that back."""
    quantised, twin = pair("modelslim-dynamic", "llama")
    shift, plain = torch.randn(256), Tensors(twin)
    with Tensors(quantised) as tensors:
        tensors["model.layers.1.post_attention_layernorm.bias"] = shift
        for module in (f"model.layers.1.mlp.{x}_proj" for x in ("gate", "up")):
            tensors[f"{module}.bias"] = -plain[f"{module}.weight"] @ shift
    check(start(quantised), twin)
    with Tensors(quantised) as tensors:
        tensors["model.norm.bias"] = shift
    with pytest.raises(FerruleError, match=r"model\.norm\.bias, which is not supported"):
        start(quantised)


def test_old_gptq_keeps_its_settings_and_weights_under_other_names(pair):
    quantised, twin = pair("gptq")
    with editing(quantised / "config.json") as config:
        settings = config.pop("quantization_config") | {"model_file_base_name": "gptq-4bit"}
    del settings["quant_method"]
    (quantised / "quantize_config.json").write_text(json.dumps(settings))
    with Tensors(quantised) as tensors:
        tensors["model.layers.0.mlp.down_proj.bias"] = torch.zeros(256)
    shutil.move(quantised / "model.safetensors", quantised / "gptq-4bit.safetensors")
    check(start(quantised), twin)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes' is not supported"),
        ("awq", {"version": "gemv"}, "version='gemv' is not supported"),
        ("awq", {"group_size": 32}, "q_proj .* its scales come to"),
        ("gptq", {"bits": 3}, "bits=3"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "its zeros are not those"),
        ("gptq", {"dynamic": {"+:(": {}}}, "not a regular expression"),
        ("gptq-desc-act", {"desc_act": False}, "desc_act is off"),
        ("fp8-block", {"fmt": "e5m2"}, "fmt='e5m2'"),
        ("fp8-block", {"weight_block_size": None}, "is not as its quantization_config says"),
        ("ct-w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-w4a16", {"config_groups": {}}, "none of config_groups targets it"),
    ],
)
def test_a_scheme_that_is_unknown_or_untrue_is_refused_by_name(name, changes, message, pair):
    quantised, _ = pair(name)
    with editing(quantised / "config.json") as config:
        config["quantization_config"] |= changes
    with pytest.raises(FerruleError, match=message):
        start(quantised)


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("awq", "qzeros"),
        ("gptq", "qweight"),
        ("ct-w4a16", "weight_packed"),
        ("fp8-block", "weight_scale_inv"),
    ],
)
def test_every_part_of_a_quantised_weight_must_be_there(name, suffix, pair):
    """F36"""
    quantised, _ = pair(name)
    with Tensors(quantised) as tensors:
        del tensors[f"model.layers.1.mlp.up_proj.{suffix}"]
    with pytest.raises(FerruleError, match=r"model\.layers\.1\.mlp\.up_proj"):
        start(quantised)


def test_only_the_shards_and_tensors_of_the_index_count(pair):
    """F36"""
    quantised, twin = pair("awq")
    tensors = Tensors(quantised)
    homes = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        stale = {name: x if homes[name] == file else x * 0 for name, x in tensors.items()}
        save_file(stale, quantised / file)
    save_file({name: x * 0 for name, x in tensors.items()}, quantised / "model.safetensors")
    (quantised / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    check(start(quantised), twin)
    (quantised / "model-1.safetensors").unlink()
    with pytest.raises(FerruleError, match=r"lacks model-1\.safetensors"):
        start(quantised)


def test_quantization_may_name_the_checkpoint_s_own_scheme_but_cannot_change_it(pair):
    quantised, twin = pair("awq")
    check(start(quantised, quantization="awq_marlin"), twin)
    with pytest.raises(FerruleError, match="quantised already, as awq"):
        start(quantised, quantization="fp8")
    with pytest.raises(FerruleError, match="can be 'fp8', 'int8', 'int4' but not 'awq'"):
        start(twin, quantization="awq")


def logprobs(llm):
    (output,) = llm.generate(random_prompts(60), greedy(1, prompt_logprobs=0), use_tqdm=False)
    return torch.tensor([next(iter(x.values())).logprob for x in output.prompt_logprobs[1:]])


def distance(llm, exact):
    """Of the middling token, since a few go to other experts."""
    return ((logprobs(llm) - exact).abs().median() / exact.std()).item()


@pytest.mark.parametrize("row", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(("codes", "loss"), [("int8", 0.008), ("fp8", 0.028), ("int4", 0.1)])
def test_quantising_while_loading_rounds_each_projection(row, codes, loss, source, tmp_path):
    llm = start(source(row), quantization=codes)
    [form] = set(formats(llm).values())
    with Tensors(twin := shutil.copytree(source(row), tmp_path / "twin")) as tensors:
        for name, exact in [each for each in tensors.items() if "_proj" in each[0]]:
            tensors[name] = form.widen(narrow(exact, form))
            assert 0.7 * loss < (tensors[name] - exact).norm() / exact.norm() < loss
    check(llm, twin)
    assert form.codes == codes and bytes_held(llm) < bytes_held(start(twin)) / 2


def test_int4_takes_the_largest_group_that_divides_a_row(source):
    found = formats(start(source("gpt_oss"), quantization="int4"))
    assert (found["qkv"], found["experts"].group) == (Format("int4", 128, zeros=True), 32)


@pytest.mark.parametrize("codes", ["fp8", "int8"])
@pytest.mark.parametrize("row", ["qwen2", "gpt_oss"])
def test_a_quantised_cache_is_smaller_and_nearly_as_good(row, codes, source):
    plain, small = (
        start(source(row), kv_cache_memory_bytes=2**21, kv_cache_dtype=x) for x in ("auto", codes)
    )
    assert small.limits.num_blocks == 4 * plain.limits.num_blocks
    assert 0 < distance(small, logprobs(plain)) < 0.1


def test_a_cache_takes_its_scales_from_a_checkpoint_that_has_them(pair):
    quantised, _ = pair("ct-fp8-kv")
    model = internals.worker(start(quantised, kv_cache_dtype="fp8")).model
    saved = [Tensors(quantised)[f"model.layers.1.self_attn.{x}_scale"].item() for x in "kv"]
    scales = model.layers[1][0].attention.kernel.cache_scales
    assert not model.unscaled and [x.unique().item() for x in scales] == saved
    assert internals.worker(start(quantised, kv_cache_dtype="int8")).model.unscaled


@pytest.mark.parametrize("row", ["llama4_text", "qwen3_next", "gemma3_text", "granitemoehybrid"])
def test_other_families_take_quantised_weights_and_caches(tmp_path, row):
    model = row_checkpoint(tmp_path, row)
    llm = start(model, quantization="int8", kv_cache_dtype="int8")
    assert 0 < distance(llm, logprobs(start(model))) < 0.1


def test_a_latent_cache_is_not_quantised(source):
    with pytest.raises(FerruleError, match="kv_cache_dtype='fp8' is not supported for latent"):
        start(source("deepseek_v3"), kv_cache_dtype="fp8")
