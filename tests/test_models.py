"""Each family gives transformers' greedy tokens and log-probabilities, however it is scheduled."""

from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

from tests.support import (
    SMOL,
    Oracle,
    greedy,
    internals,
    random_prompts,
    start,
)
from tests.support.families import REAL, ROWS, row_checkpoint
from tests.support.graphs import GraphPlatform

QUICK = SMOL, "openai-community/gpt2"
CHECKPOINTS = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in REAL
]
STORY = (
    "The ferry left the harbour at six, an hour before the fog lifted. On deck a girl counted "
    "gulls while her grandfather read the tide tables aloud, as if they were poems. By noon they "
    "could see the island: a lighthouse, four white houses and a great many sheep. Nobody came to "
    "meet them, so they carried the boxes up the hill themselves and lit the stove."
)
LENGTHS = 37, 1, 16, 15


class Case(NamedTuple):
    model: object
    oracle: Oracle
    prompts: list


every_model = pytest.mark.parametrize("case", [*ROWS, *CHECKPOINTS], indirect=True)


@pytest.fixture(scope="module")
def case(request, tmp_path_factory):
    if request.param in ROWS:
        model = row_checkpoint(tmp_path_factory.mktemp("model"), request.param)
        return Case(model, Oracle(model), random_prompts(*LENGTHS))
    story = iter(AutoTokenizer.from_pretrained(request.param).encode(STORY))
    prompts = [[next(story) for _ in range(length)] for length in LENGTHS]
    return Case(request.param, Oracle(request.param), prompts)


@every_model
def test_alone(case):
    params = greedy(prompt_logprobs=3)
    case.oracle.check(start(case.model).generate(case.prompts[0], params), params)


@every_model
@pytest.mark.parametrize("budget", [None, 7], ids=["whole", "chunked"])
def test_batched(case, budget):
    llm = start(case.model, max_num_batched_tokens=budget)
    params = [
        greedy(6, prompt_logprobs=0),
        greedy(12, prompt_logprobs=1, logprobs=5),
        greedy(3, logprobs=None),
        greedy(9, prompt_logprobs=2, logprobs=0),
    ]
    case.oracle.check(llm.generate(case.prompts, params), params)


@every_model
def test_after_a_prefix_hit(case):
    llm, prompt = start(case.model), case.prompts[0]
    llm.generate(prompt, greedy(1))
    params = [greedy(8), greedy(8), greedy(8, prompt_logprobs=1)]
    outputs = llm.generate([prompt, prompt[:20] + case.prompts[2], prompt], params)
    # Recurrent state was kept only where the first prompt's last block ends.
    second = 0 if internals.limits(llm).groups[-1].recurrent else 16
    assert [output.num_cached_tokens for output in outputs[:2]] == [32, second]
    case.oracle.check(outputs, params)


@every_model
def test_after_preemption(case):
    llm, params = start(case.model, max_num_batched_tokens=9), greedy(40, prompt_logprobs=1)
    internals.leave_room(llm, requests=2, length=32)
    outputs = llm.generate(case.prompts[2:], params)
    assert internals.num_preemptions(llm) > 0
    case.oracle.check(outputs, params)


@pytest.mark.parametrize("case", ROWS, indirect=True)
def test_in_graphs(case, site):
    platform, params = GraphPlatform(), greedy(6)
    llm = start(
        case.model,
        platform=site.add_platform(platform),
        max_num_batched_tokens=20,
        max_model_len=64,
        kv_cache_memory_bytes=2**22,
    )
    case.oracle.check(llm.generate([*case.prompts[:3], case.prompts[0]], params), params)
    assert {shape.decode for shape in platform.graphs.replayed} == {False, True}
