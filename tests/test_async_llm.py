"""`AsyncLLM`, with its engine in a real child process."""

import asyncio
import gc
import gzip
import json
import re

import psutil
import pytest

from ferrule import (
    AsyncEngineArgs,
    AsyncLLM,
    EngineDeadError,
    FerruleError,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from tests.support import greedy, joined, random_prompts, start
from tests.support.puppet import Puppet, say

OPTIONS = {"platform": "reference", "dtype": "float32", "logits_processors": [Puppet]}
ENDLESS = SamplingParams(max_tokens=4000, ignore_eos=True)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return tmp_path_factory.mktemp("traces")


@pytest.fixture(scope="module")
def engine(assistant, traces):
    """Each test runs it on a new event loop."""
    profiling = {"profiler": "torch", "torch_profiler_dir": str(traces)}
    arguments = AsyncEngineArgs(
        model=assistant, max_num_seqs=4, profiler_config=profiling, **OPTIONS
    )
    engine = AsyncLLM.from_engine_args(arguments)
    yield engine
    engine.shutdown()


async def listed(outputs):
    return [output async for output in outputs]


def children():
    return {
        child for child in psutil.Process().children() if "ferrule" in " ".join(child.cmdline())
    }


def test_many_requests_at_once_give_what_llm_gives(engine, assistant):
    prompts = random_prompts(*range(1, 40, 4))
    params = [
        greedy(20, prompt_logprobs=1),
        SamplingParams(n=3, seed=1, stop="a", max_tokens=60),
    ] * 5

    async def main():
        streams = (engine.generate(*each) for each in zip(prompts, params, strict=True))
        return await asyncio.gather(*map(listed, streams))

    expected = start(assistant).generate(prompts, params)
    for (*_, ours), theirs in zip(asyncio.run(main()), expected, strict=True):
        assert ours.finished
        assert len(ours.prompt_logprobs or ()) == len(theirs.prompt_logprobs or ())
        for a, b in zip(ours.outputs, theirs.outputs, strict=True):
            assert (a.text, a.token_ids, a.finish_reason) == (b.text, b.token_ids, b.finish_reason)
            assert a.cumulative_logprob == pytest.approx(b.cumulative_logprob, abs=1e-3)


def test_output_kind_says_what_each_result_holds(engine):
    def run(kind):
        params = SamplingParams(output_kind=kind)
        return asyncio.run(listed(engine.generate("<slow>" + say("abcd"), params, "7")))

    cumulative, deltas, (final,) = map(run, RequestOutputKind)
    texts = [output.outputs[0].text for output in cumulative]
    assert len(texts) > 1 and all(map("abcd".startswith, texts))
    assert len(deltas) > 1
    assert cumulative[-1].outputs == joined(deltas)[0].outputs == final.outputs
    assert (final.request_id, final.outputs[0].text) == ("7", "abcd")


def test_a_grammar_reaches_the_other_process(engine):
    async def main():
        prompt = await engine.render([{"role": "user", "content": "a number"}])
        params = SamplingParams(n=2, structured_outputs=StructuredOutputsParams(regex=r"[0-9]{5}"))
        return (await listed(engine.generate(prompt, params)))[-1]

    assert [bool(re.fullmatch(r"\d{5}", s.text)) for s in asyncio.run(main()).outputs] == [True] * 2


def test_f15_aborting_ends_every_sample_and_frees_its_place(engine):
    async def main():
        params = SamplingParams(n=4, max_tokens=4000, ignore_eos=True)
        stream = engine.generate("<slow>", params, "long")
        await anext(stream)
        with pytest.raises(FerruleError, match="'long' is in use"):
            await anext(engine.generate("a", params, "long"))
        await engine.abort(["long", "unknown"])
        *_, last = await listed(stream)
        assert [sample.finish_reason for sample in last.outputs] == ["abort"] * 4
        return await asyncio.wait_for(listed(engine.generate(say("hi"), None, "long")), 30)

    assert asyncio.run(main())[-1].outputs[0].text == "hi"


def test_cancelling_or_closing_a_stream_aborts_it(engine):
    async def main():
        for _ in range(4):  # as many as can run at once
            stream = engine.generate("<slow>", ENDLESS)
            await anext(stream)
            await stream.aclose()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(listed(engine.generate("<slow>", ENDLESS)), 0.1)
        return await asyncio.wait_for(listed(engine.generate(say("hi"))), 30)

    assert asyncio.run(main())[-1].outputs[0].text == "hi"


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ([5, 999], {}, "token id 999"),
        ("a", {"extra_args": {"f": print}}, "cannot be sent"),
        ("a", {"seed": 10**30}, "cannot be sent"),
    ],
)
def test_a_bad_request_fails_alone(engine, prompt, params, cause):
    with pytest.raises(FerruleError, match=cause):
        asyncio.run(listed(engine.generate(prompt, SamplingParams(**params))))
    huge = SamplingParams(min_tokens=2**40, max_tokens=None)
    assert (
        asyncio.run(listed(engine.generate([5] * 4090, huge)))[-1].outputs[0].finish_reason
        == "length"
    )


def test_the_prefix_cache_can_be_emptied(engine):
    async def main():
        counts = []
        for reset in False, False, True:
            assert not reset or await engine.reset_prefix_cache()
            (output,) = await listed(engine.generate([9] * 40, greedy(1)))
            counts.append(output.num_cached_tokens)
        return counts

    assert asyncio.run(main()) == [0, 32, 0]


def test_a_profile_names_the_phases_of_a_step(engine, traces):
    async def main():
        await engine.start_profile()
        with pytest.raises(FerruleError, match="running already"):
            await engine.start_profile()
        await listed(engine.generate("a", greedy(3)))
        await engine.stop_profile()

    asyncio.run(main())
    (trace,) = traces.iterdir()
    names = {
        event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert {f"ferrule: {name}" for name in ("schedule", "prepare", "forward", "sample")} <= names


def test_f30_a_killed_engine_fails_open_and_later_requests(assistant):
    before = children()
    engine = AsyncLLM(assistant, skip_tokenizer_init=True, **OPTIONS)
    (child,) = children() - before

    async def main():
        stream = engine.generate([5], ENDLESS)
        await anext(stream)
        child.kill()
        for failing in listed(stream), listed(engine.generate([5])), engine.check_health():
            with pytest.raises(EngineDeadError, match="killed by SIGKILL"):
                await asyncio.wait_for(failing, 30)

    asyncio.run(main())
    assert engine.errored


def test_the_process_ends_with_the_last_reference(assistant):
    before = children()

    async def main():
        engine = AsyncLLM(assistant, skip_tokenizer_init=True, **OPTIONS)
        await listed(engine.generate([5], greedy(2)))
        assert children() - before
        del engine
        await asyncio.sleep(0.01)
        gc.collect()
        assert children() == before

    asyncio.run(main())


def test_a_start_that_fails_says_why_and_leaves_no_process(assistant):
    before = children()
    with pytest.raises(FerruleError, match="max_model_len=9999 is more than"):
        AsyncLLM(assistant, max_model_len=9999, **OPTIONS)
    with pytest.raises(FerruleError, match="cannot import the logits processor"):
        AsyncLLM(
            assistant, logits_processors=[type("Local", (Puppet,), {"__module__": "__main__"})]
        )
    assert children() == before
