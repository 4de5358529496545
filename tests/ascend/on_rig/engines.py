"""Whole models that are quantised, adapted or offloaded, on A2 and A3."""

import shutil

import pytest
import torch

from tests.ascend.on_rig.driving import graph_shapes, kernels, mixed_batch, start
from tests.support import accuracy
from tests.support.adapters import adapted_oracle, adapter
from tests.support.quantised import quantised_checkpoint, source_checkpoint

WEIGHT_ONLY = {"WeightOnlyLinear", "WeightOnlyExperts"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Every token takes all the experts, so that rounding cannot change its choice."""
    return source_checkpoint(tmp_path_factory.mktemp("source"), "qwen3_moe", num_experts_per_tok=4)


def errors(llm, folder, **more):
    return accuracy.errors(folder, mixed_batch(llm, **more), torch.bfloat16)


def check_native(llm, names):
    assert set(kernels(llm).values()) >= names
    assert {shape.decode for shape in graph_shapes(llm)} == {True, False}


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"quantization": "int8", "kv_cache_dtype": "int8"}, WEIGHT_ONLY | {"Int8Attention"}),
        ({"quantization": "int4", "cpu_offload_gb": 1e-3}, WEIGHT_ONLY),
        ({"cpu_offload_gb": 1e-3}, {"AscendLinear", "AscendExperts"}),
    ],
)
def test_a_model_is_as_accurate_as_on_the_references(source, options, names):
    llm = start(source, **options)
    plain = start(source, platform="reference", dtype="bfloat16", **options)
    assert errors(llm, source)[0] < 1.5 * errors(plain, source)[0]
    check_native(llm, names)


def test_a_modelslim_checkpoint_takes_the_int8_products(source, tmp_path):
    quantised, twin = quantised_checkpoint(tmp_path, "modelslim-dynamic", source, torch.bfloat16)
    llm = start(quantised)
    ours, theirs = errors(llm, twin)
    assert ours < 4 * theirs  # a typical input has two bits fewer in int8 than in bfloat16
    check_native(llm, {"W8A8Linear", "W8A8Experts"})


def test_an_adapter_is_as_accurate_as_its_merged_weights(model, tmp_path):
    request, merged = adapter(tmp_path / "lora", model), shutil.copytree(model, tmp_path / "merged")
    adapted_oracle(model, request).model.merge_and_unload().save_pretrained(merged)
    llm = start(model, enable_lora=True)
    ours, theirs = errors(llm, merged, lora_request=request)
    assert ours < 1.5 * theirs
    check_native(llm, {"AscendLora"})
