"""The experts that each token was sent to, against those that transformers chooses."""

import asyncio
import base64
import io
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from ferrule import AsyncLLM, FerruleError
from tests.support import Oracle, greedy, internals, joined, random_prompts, start
from tests.support.families import row_checkpoint
from tests.support.serving import Server

ON = {"enable_return_routed_experts": True}


def check(folder, outputs):
    oracle, chosen = Oracle(folder), {}
    for index, layer in enumerate(oracle.model.model.layers):
        if hasattr(layer.mlp, "experts"):
            note = lambda _, inputs, index=index: chosen.__setitem__(index, inputs[1])  # noqa: E731
            layer.mlp.experts.register_forward_pre_hook(note)
    assert outputs
    for output in outputs:
        for sample in output.outputs:
            token_ids = output.prompt_token_ids + sample.token_ids[:-1]
            oracle.logits(token_ids)
            expected = np.full((len(token_ids), len(oracle.model.model.layers), 2), -1)
            for index, ids in chosen.items():
                expected[:, index] = ids
            assert np.array_equal(np.sort(sample.routed_experts), np.sort(expected))


@pytest.mark.parametrize("row", ["qwen3_moe", "qwen3_next", "gpt_oss", "mixtral"])
def test_they_cover_chunks_and_cached_prefixes(tmp_path, any_platform, row):
    options = {"platform": any_platform, "max_num_batched_tokens": 24, "max_model_len": 64}
    llm, (prompt, other) = (
        start(row_checkpoint(tmp_path, row), **options, **ON),
        random_prompts(37, 3),
    )
    outputs = llm.generate([prompt, other, prompt], greedy(5)) + llm.generate(prompt, greedy(2))
    # With windows in every layer, no cache holds all the tokens.
    assert outputs[-1].num_cached_tokens == (0 if row == "mixtral" else 32)
    check(tmp_path, outputs)


def test_they_survive_preemption_and_end_a_stream(tmp_path):
    llm = start(row_checkpoint(tmp_path, "qwen3_moe"), **ON)
    internals.leave_room(llm, requests=2, length=32)
    outputs = joined(llm.stream(random_prompts(16, 15), greedy(40)))
    assert internals.num_preemptions(llm) > 0
    check(tmp_path, outputs)


def test_they_come_from_a_child_process_and_through_transformers_modules(tmp_path):
    async def generate():
        options = {"platform": "reference", "model_impl": "transformers", **ON}
        llm = AsyncLLM(row_checkpoint(tmp_path, "qwen3_moe"), **options)
        try:
            return [each async for each in llm.generate([5, 6, 7], greedy(4), "only")][-1:]
        finally:
            llm.shutdown()

    check(tmp_path, asyncio.run(generate()))


def test_they_are_off_by_default_and_refused_for_a_dense_model(tmp_path, tiny):
    (output,) = start(row_checkpoint(tmp_path, "qwen3_moe")).generate([5], greedy(1))
    assert output.outputs[0].routed_experts is None
    with pytest.raises(FerruleError, match="needs a model that has experts"):
        start(tiny, **ON)


def test_the_server_sends_them_with_each_finished_choice(tmp_path):
    with Server(row_checkpoint(tmp_path, "qwen3_moe"), "--enable-return-routed-experts") as server:
        body = {"prompt": [5, 6, 7], "max_tokens": 3, "n": 2, "return_token_ids": True}
        choices = httpx.post(f"{server.url}/v1/completions", json=body).json()["choices"]
    for choice in choices:
        choice["routed_experts"] = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    samples = [SimpleNamespace(**choice) for choice in choices]
    check(tmp_path, [SimpleNamespace(prompt_token_ids=[5, 6, 7], outputs=samples)])
