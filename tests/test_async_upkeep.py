"""Adapters, sleep and new weights through `AsyncLLM`, with its engine in a real child process."""

import asyncio
import os
import shutil
import tempfile

import pytest
import torch
from safetensors.torch import load_file

from ferrule import AsyncLLM, EngineDeadError, FerruleError, LoRARequest, SamplingParams
from ferrule.process.parcel import pack, unpack
from tests.support import Oracle, greedy, random_prompts, trained
from tests.support.adapters import adapted_oracle, adapter
from tests.support.on_disk import install
from tests.support.puppet import SLOW, Puppet

PARAMS, (PROMPT,) = greedy(6), random_prompts(21)
K = "model.layers.1.self_attn.k_proj.weight"
OPTIONS = {"dtype": "float32", "skip_tokenizer_init": True, "enable_lora": True}


@pytest.fixture(scope="module")
def engine(tiny):
    options = {"platform": "reference", "logits_processors": [Puppet], "max_cpu_loras": 1}
    engine = AsyncLLM(tiny, max_loras=2, **OPTIONS, **options)
    yield engine
    engine.shutdown()


@pytest.fixture(scope="module")
def loras(tiny, tmp_path_factory):
    return [adapter(tmp_path_factory.mktemp("lora"), tiny, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def newer(tiny, tmp_path_factory):
    return trained(tiny, tmp_path_factory.mktemp("newer") / "model")


@pytest.fixture
def own(loras, tmp_path):
    return LoRARequest("own", 9, shutil.copytree(loras[0].path, tmp_path / "own"))


@pytest.fixture
def stuck(own):
    """An adapter whose reading lasts until its config is written to."""
    config = own.lora_path / "adapter_config.json"
    config.unlink()
    os.mkfifo(config)
    return own, lambda: asyncio.to_thread(config.write_text, "{}")


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 120))


async def last(stream):
    return [output async for output in stream][-1]


async def ask(engine, lora=None, params=PARAMS):
    return await last(engine.generate(PROMPT, params, lora_request=lora))


async def begun(engine, params):
    """A task for a request that is under way."""
    stream = engine.generate([SLOW, *PROMPT], params)
    await anext(stream)
    return asyncio.create_task(last(stream))


def test_more_adapters_than_slots_at_once(engine, tiny, loras):
    each = [None, *loras]

    async def main():
        return await asyncio.gather(*(ask(engine, lora) for lora in each * 2))

    outputs = run(main())
    for i, lora in enumerate(each):
        adapted_oracle(tiny, lora).check(outputs[i :: len(each)], PARAMS)
        assert outputs[i].lora_request is lora


def test_an_added_adapter_outlives_its_files_until_it_is_removed(engine, tiny, loras, own):
    async def main():
        assert [await engine.add_lora(own) for _ in range(2)] == [True, False]
        shutil.rmtree(own.path)
        await ask(engine, loras[1])
        adapted_oracle(tiny, loras[0]).check([await ask(engine, own)], PARAMS)
        assert await engine.list_loras() == {9}
        assert [await engine.remove_lora(9) for _ in range(2)] == [True, False]
        await ask(engine, loras[1])
        for failing in ask(engine, own), engine.add_lora(own):
            with pytest.raises(FerruleError, match="cannot be read"):
                await failing
        assert not await engine.list_loras()

    run(main())


def test_a_slow_and_bad_adapter_holds_up_nobody_and_fails_alone(engine, tiny, loras, stuck):
    lora, let_go = stuck

    async def main():
        await engine.add_lora(loras[1])
        waiting = asyncio.create_task(ask(engine, lora))
        try:
            for other in None, loras[1]:
                adapted_oracle(tiny, other).check([await ask(engine, other)], PARAMS)
            assert not waiting.done()
        finally:
            await let_go()
        with pytest.raises(FerruleError, match="lacks peft_type"):
            await waiting
        await engine.remove_lora(loras[1].adapter_id)

    run(main())


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_what_becomes_of_an_open_request_in_a_sleep(engine, oracle, level, mode):
    params = greedy(400 if mode == "abort" else 15)

    async def main():
        request = await begun(engine, params)
        sleep = asyncio.create_task(engine.sleep(level, mode))
        for reason in "going to sleep|asleep", "asleep: call wake_up":
            with pytest.raises(FerruleError, match=reason):
                await ask(engine)
            await sleep
        assert await engine.is_sleeping() and request.done() == (mode != "keep")
        await engine.wake_up()
        assert not await engine.is_sleeping()
        return await request

    output = run(main())
    if mode == "abort":
        assert output.outputs[0].finish_reason == "abort"
    else:
        oracle.check([output], params)


def test_no_request_is_left_waiting_for_a_sleep_whose_caller_has_gone(engine):
    async def main():
        request = await begun(engine, greedy(400))
        sleep = asyncio.create_task(engine.sleep(1, "keep"))
        await asyncio.sleep(0)
        sleep.cancel()
        with pytest.raises(FerruleError, match="asleep"):
            await request
        await engine.wake_up()

    run(main())


def test_a_bad_argument_disturbs_no_request(engine, oracle):
    async def main():
        request = await begun(engine, greedy(15))
        for failing, name in [
            (engine.sleep(3), "level"),
            (engine.sleep(1, "nap"), "mode"),
            (engine.wake_up(["cache"]), "tags"),
            (engine.wake_up(7), "tags"),
            (engine.update_weights(7), "a folder, or names with tensors"),
            (engine.update_weights({K: [1.0]}), "must be a name, with a tensor"),
            (engine.update_weights({K: torch.ones(3, 3)}), "k_proj"),
            (engine.update_weights("/nowhere/at/all"), "not a folder"),
        ]:
            with pytest.raises(FerruleError, match=name):
                await failing
        return await request

    oracle.check([run(main())], greedy(15))


def test_every_form_of_new_weights(engine, tiny, newer, oracle, loras, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(newer.parent)
    tensors, judge = load_file(newer / "model.safetensors"), adapted_oracle(newer, loras[0])

    async def main():
        for new in newer.name, tensors, iter(tensors.items()):
            await engine.update_weights(new)
            judge.check([await ask(engine, loras[0])], PARAMS)
            await engine.update_weights(tiny if new == newer.name else None)
            oracle.check([await ask(engine)], PARAMS)

    run(main())
    assert not list(tmp_path.iterdir())


def test_a_trainer_s_round_keeps_its_requests(engine, tiny, newer):
    tensors = load_file(newer / "model.safetensors")

    async def main():
        await engine.update_weights({K: tensors[K]})
        request = await begun(engine, greedy(15))
        await engine.sleep(2, "keep")
        await engine.wake_up(["weights"])
        assert await engine.is_sleeping()
        await engine.wake_up(["kv_cache"])
        with pytest.raises(FerruleError, match="lacks some of its weights"):
            await ask(engine)
        assert not request.done()
        await engine.update_weights(tensors)
        assert (await request).outputs[0].finish_reason == "length"
        Oracle(newer).check([await ask(engine)], PARAMS)
        await engine.update_weights(tiny)

    run(main())


def test_tensors_of_any_kind_cross_unchanged(tmp_path):
    whole = torch.randn(5, 7)
    tensors = {
        "whole": torch.nn.Parameter(whole),
        "tied": whole,
        "strided": whole.T[::2],
        "column": whole[:1, 2],
        "scalar": torch.tensor(3, dtype=torch.int8),
        "empty": torch.empty(0, 4),
        **{str(dtype): whole.to(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn)},
    }
    arrived = unpack(pack(tensors, tmp_path / "file"))
    assert arrived.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert arrived[name].dtype == tensor.dtype
        assert torch.equal(arrived[name].float(), tensor.float())


TAPED = """
    import os, time
    from pathlib import Path
    from ferrule.hooks import API_VERSION, Probe, hookimpl

    HERE = Path(__file__).parent

    @hookimpl
    def ferrule_probe():
        return Probe(name="taped", api_version=API_VERSION, devices=["0"])

    @hookimpl
    def ferrule_platform():
        from tests.support.graphs import GraphPlatform, TapedGraphs

        class Logged(TapedGraphs):
            def capture(self, run, step):
                while (HERE / "slow").exists():
                    time.sleep(0.01)
                if (HERE / "fatal").exists():
                    os._exit(7)
                with (HERE / "captured").open("a") as log:
                    print(step.shape, file=log)
                return super().capture(run, step)

        return GraphPlatform(Logged())
"""


@pytest.mark.long
def test_waking_captures_again_and_only_death_ends_a_long_action(
    tiny, oracle, stuck, tmp_path, monkeypatch
):
    site = install(tmp_path / "site", "taped", TAPED)
    monkeypatch.syspath_prepend(site)
    sizes = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 32}
    engine = AsyncLLM(tiny, platform="taped", step_timeout=2, **sizes, **OPTIONS)
    (lora, let_go), at_start = stuck, (site / "captured").read_text()

    async def main():
        reading = asyncio.create_task(ask(engine, lora))
        await asyncio.sleep(3)
        await let_go()
        with pytest.raises(FerruleError, match="lacks peft_type"):
            await reading

        stream = engine.generate(PROMPT, SamplingParams(max_tokens=40, ignore_eos=True))
        await anext(stream)
        await engine.sleep(2, "keep")
        await asyncio.sleep(3)
        (site / "slow").touch()
        waking = asyncio.create_task(engine.wake_up())
        await asyncio.sleep(3)
        assert not waking.done()
        (site / "slow").unlink()
        await waking
        assert at_start and (site / "captured").read_text() == at_start * 2
        assert (await last(stream)).outputs[0].finish_reason == "length"
        oracle.check([await ask(engine)], PARAMS)
        assert (site / "captured").read_text() == at_start * 2

        await engine.sleep()
        (site / "fatal").touch()
        with pytest.raises(EngineDeadError, match="exited with status 7"):
            await engine.wake_up()

    run(main())
