"""An option that is unknown, out of range or beyond the memory is refused with a remedy."""

import math

import numpy as np
import pytest
import torch

from ferrule import FerruleError, SamplingParams
from ferrule.backend import AttentionBackend
from tests.support import cache_bytes, greedy, start
from tests.support.plugins import CpuPlatform


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_length": 64}, "no option 'max_model_length': did you mean 'max_model_len'"),
        ({"colour": "red"}, "no option 'colour': leave it out"),
        ({"pipeline_parallel_size": 4}, "does not support pipeline_parallel_size=4"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization=1.5.*<= 1"),
        ({"gpu_memory_utilization": math.nan}, "gpu_memory_utilization=nan"),
        ({"max_num_seqs": 0}, "max_num_seqs=0.*>= 1"),
        ({"max_num_batched_tokens": "many"}, "max_num_batched_tokens='many'.*int"),
        ({"max_model_len": 513}, "max_model_len=513 is more than the 512.*lower it"),
        ({"dtype": "int3"}, "dtype='int3'.*bfloat16"),
        ({"scheduling_policy": "random"}, "scheduling_policy='random'.*fcfs"),
        ({"override_generation_config": {"beams": 2}}, "cannot set 'beams'"),
        ({"platform": "abacus"}, "'abacus' is not available"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(tiny, options, message):
    with pytest.raises(FerruleError, match=message):
        start(tiny, **options)


def test_vllms_tuning_options_get_a_notice_and_its_defaults_pass(tiny, oracle, caplog):
    llm = start(tiny, block_size=32, tensor_parallel_size=1, max_model_len=-1, max_num_seqs=None)
    (notice,) = caplog.messages
    assert "block_size" in notice
    oracle.check(llm.generate("the", greedy()), greedy())


@pytest.mark.parametrize(
    "params",
    [
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"seed": 1.5},
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"top_k": -2},
        {"top_p": 0},
        {"top_p": 1.1},
        {"min_p": 1.1},
        {"presence_penalty": 2.5},
        {"frequency_penalty": -2.5},
        {"repetition_penalty": 0},
        {"logit_bias": {3: math.nan}},
        {"logit_bias": {3: math.inf}},
        {"allowed_token_ids": []},
        {"bad_words": [""]},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"stop": ""},
        {"stop": "x", "detokenize": False},
        {"stop_token_ids": ["x"]},
        {"logprobs": -2},
        {"prompt_logprobs": -2},
        {"beam_width": 4},
    ],
    ids=str,
)
def test_a_bad_sampling_parameter_is_named(params):
    name = next(iter(params))
    with pytest.raises(FerruleError, match=rf"\b{name}\b"):
        SamplingParams(**params)


@pytest.mark.parametrize(
    ("name", "given", "plain"),
    [
        ("top_k", np.int64(3), 3),
        ("top_p", np.float32(0.5), 0.5),
        ("stop_token_ids", torch.tensor([4]), [4]),
        ("logit_bias", {np.int64(4): np.float32(0.5)}, {4: 0.5}),
    ],
)
def test_numbers_from_numpy_and_torch_count_as_pythons(name, given, plain):
    assert SamplingParams(**{name: given}) == SamplingParams(**{name: plain})


@pytest.mark.parametrize(
    ("free", "options", "message"),
    [
        (10**5, {}, "the weights take.*only 100000 bytes.*use quantization"),
        (10**6, {}, "no memory is left for the KV cache.*lower max_num_seqs"),
        (10**9, {"gpu_memory_utilization": 0.001}, "no memory is left.*gpu_memory_utilization"),
        (10**9, {"kv_cache_memory_bytes": 2**40}, "kv_cache_memory_bytes is 1024.00 GiB.*lower"),
        (10**9, {"kv_cache_memory_bytes": 1}, "holds 0 tokens.*raise kv_cache_memory_bytes"),
    ],
)
def test_too_little_memory(tiny, site, free, options, message):
    name = site.add_platform(CpuPlatform(memory=lambda: (free, free)))
    with pytest.raises(FerruleError, match=message):
        start(tiny, platform=name, **options)


def test_a_context_that_was_asked_for_is_never_shrunk(tiny):
    with pytest.raises(FerruleError, match="holds 64 tokens, too few for max_model_len=65: lower"):
        start(tiny, kv_cache_memory_bytes=cache_bytes(tiny, 64), max_model_len=65)


def test_an_allocation_that_fails_at_the_start(tiny, site):
    class Starved(AttentionBackend):
        def allocate(self, num_blocks):
            raise torch.OutOfMemoryError("tried to allocate 3 GiB")

    with pytest.raises(FerruleError, match=r"out of memory.*gpu_memory_utilization.*3 GiB"):
        start(tiny, platform=site.add_platform(CpuPlatform(kernels=[Starved])))


def test_sampling_parameters_take_what_vllm_programs_pass():
    given = {"best_of": 1, "structured_outputs": None, "seed": -1, "top_p": None}
    params = SamplingParams.from_optional(**given, logit_bias={"5": 100}, max_tokens=1e3)
    assert params == SamplingParams(logit_bias={5: 100}, max_tokens=1000)
    with pytest.raises(FerruleError, match="does not support best_of=3"):
        SamplingParams(best_of=3)


def test_the_hosts_allocator_running_out_names_the_remedy(tiny, site):
    class Greedy(AttentionBackend):
        def allocate(self, num_blocks):
            torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(FerruleError, match=r"out of memory.*kv_cache_memory_bytes"):
        start(tiny, platform=site.add_platform(CpuPlatform(kernels=[Greedy])))
