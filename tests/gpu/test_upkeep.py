"""Whole engines on a card: quantised, adapted, offloaded, asleep and updated, all under graphs."""

import gc

import pytest
import torch
from safetensors.torch import load_file

from ferrule import LLM, SamplingParams
from tests.support import internals, random_prompts, tiny_checkpoint, trained
from tests.support.adapters import adapter

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 4}
OPTIONS = [
    {},
    {"quantization": "fp8", "kv_cache_dtype": "fp8", "enable_lora": True},
    {"quantization": "int4", "cpu_offload_gb": 2**-11},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), **SIZES)


def start(model, **options):
    sizes = {"kv_cache_memory_bytes": 2**30, "max_num_batched_tokens": 128, "max_num_seqs": 8}
    return LLM(model, platform="cuda", dtype="bfloat16", **sizes, **options)


def answers(llm, lora=None):
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)
    prompts, loras = random_prompts(150, 5, 40), [lora, None, lora]
    outputs = llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
    assert len(llm._pipeline.executor.runner.graphs) > 1
    return [(x.outputs[0].token_ids, x.outputs[0].cumulative_logprob) for x in outputs]


@pytest.mark.parametrize("options", OPTIONS)
def test_it_sleeps_and_takes_new_weights(model, tmp_path, options):
    lora = adapter(tmp_path / "lora", model) if "enable_lora" in options else None
    newer = trained(model, tmp_path / "newer")
    expected = answers(start(newer, **options), lora)
    gc.collect()
    others, llm = torch.cuda.memory_reserved(), start(model, **options)
    kernels = [choice.kernel for choice in internals.worker(llm).chooser.choices]
    assert all(kernel.__module__.startswith(("ferrule_gpu", "ferrule_cuda")) for kernel in kernels)
    before = answers(llm, lora)
    for level in 1, 2:
        llm.sleep(level)
        assert torch.cuda.memory_reserved() - others < 2**25
        llm.wake_up()
        assert answers(llm, lora) == before != expected
    graphs = len(llm._pipeline.executor.runner.graphs)
    llm.update_weights(load_file(newer / "model.safetensors", device="cuda"))
    assert answers(llm, lora) == expected
    assert len(llm._pipeline.executor.runner.graphs) == graphs


@pytest.mark.parametrize("gigabytes", [2**-9, 1])
def test_offloading_changes_no_output(model, gigabytes):
    assert answers(start(model, cpu_offload_gb=gigabytes)) == answers(start(model))
