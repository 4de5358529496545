"""The quantised checkpoints that other tests rely on, and their twins."""

import functools

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from tests.support.quantised import CASES, quantised_checkpoint, source_checkpoint


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return functools.cache(lambda row: source_checkpoint(tmp_path_factory.mktemp(row), row))


def error_of(name):
    """Bounds on the relative error from rounding normally distributed weights."""
    if "fp8" in name:
        return 0.02, 0.03
    if any(word in name for word in ("int8", "w8", "8bit", "modelslim")):
        return 0.005, 0.01
    return 0.07, 0.13


def tensors_in(folder):
    [path] = folder.glob("*.safetensors")
    return load_file(path)


@pytest.mark.parametrize(("name", "row"), CASES)
def test_a_twin_is_as_close_to_its_source_as_the_format_allows(name, row, source, tmp_path):
    quantised, twin = quantised_checkpoint(tmp_path, name, source(row))
    model, report = AutoModelForCausalLM.from_pretrained(twin, output_loading_info=True)
    assert not any(report.values()) and not hasattr(model.config, "quantization_config")
    stored, restored = tensors_in(quantised), tensors_in(twin)
    for key, original in tensors_in(source(row)).items():
        error = (restored[key] - original).norm() / original.norm()
        if key in stored and stored[key].dtype in (torch.float32, torch.float16):
            assert error < 1e-3 and torch.equal(restored[key], stored[key].float()), key
        else:
            low, high = error_of("fp8" if name == "ct-mixed" and "attn" in key else name)
            assert low < error < high, key


@pytest.mark.parametrize(
    ("name", "row", "config"),
    [
        ("ct-w4a16-asym", "qwen2", None),
        ("ct-w4a16-actorder", "llama", None),
        ("ct-mixed", "llama", None),
        ("fp8-block", "llama", FineGrainedFP8Config(dequantize=True)),
        ("mxfp4", "gpt_oss", Mxfp4Config(dequantize=True)),
    ],
)
def test_transformers_finds_the_twins_weights_in_the_files(name, row, config, source, tmp_path):
    quantised, twin = quantised_checkpoint(tmp_path, name, source(row))
    options = {"quantization_config": config} if config else {}
    model = AutoModelForCausalLM.from_pretrained(quantised, **options)
    if not config:
        model(torch.tensor([[3]]))  # compressed-tensors unpacks on the first call
    found = model.state_dict()
    for key, expected in tensors_in(twin).items():
        assert torch.equal(found[key].float(), expected), key


@pytest.mark.parametrize("name", ["ct-fp8-tensor-static", "fp8-tensor-static"])
def test_layers_that_an_engine_fuses_have_scales_of_their_own(name, source, tmp_path):
    stored = tensors_in(quantised_checkpoint(tmp_path, name, source("llama")).quantised)
    scales = {stored[f"model.layers.0.self_attn.{x}_proj.weight_scale"].item() for x in "qkv"}
    assert len(scales) == 3


@pytest.mark.parametrize(
    ("name", "suffix"), [("ct-w4a16-actorder", "weight_g_idx"), ("gptq-desc-act", "g_idx")]
)
def test_ordering_by_activation_scatters_the_groups(name, suffix, source, tmp_path):
    stored = tensors_in(quantised_checkpoint(tmp_path, name, source("llama")).quantised)
    groups = stored[f"model.layers.0.mlp.down_proj.{suffix}"]
    assert (groups.diff() < 0).any() and (groups.bincount() == 32).all()


@pytest.mark.parametrize(
    ("dtype", "saved_as"), [(torch.float16, torch.int64), (torch.bfloat16, torch.float32)]
)
def test_the_models_dtype_decides_that_of_modelslims_scales(dtype, saved_as, source, tmp_path):
    pair = quantised_checkpoint(tmp_path, "modelslim-static", source("llama"), dtype)
    assert tensors_in(pair.quantised)["model.layers.0.mlp.up_proj.deq_scale"].dtype == saved_as
