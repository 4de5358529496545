"""Importing ferrule, interrupting an `LLM`, and dropping one."""

import contextlib
import gc
import itertools
import signal
import subprocess
import sys
import threading
import weakref

import psutil
import pytest
import torch

from tests.support import greedy, internals, random_prompts, scripted, start
from tests.support.graphs import GraphPlatform
from tests.support.plugins import CpuPlatform
from tests.support.static import StaticAttention


@pytest.mark.parametrize(
    "program",
    [
        "import ferrule; ferrule.SamplingParams(top_k=3)",
        "import ferrule.hooks, ferrule.engine.engine",
        "from ferrule.discovery import Plugins; Plugins('reference').choose()",
    ],
)
def test_torch_is_not_imported_until_a_model_needs_it(program):
    check = "import sys; assert not {'torch', 'transformers', 'triton'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"{program}; {check}"], check=True)


@contextlib.contextmanager
def striking_at(call, action):
    """Acts as ferrule's nth function call begins, as a signal or the garbage collector may."""
    calls, previous = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        ours = frame.f_globals.get("__name__", "").startswith("ferrule.")
        if ours and frame.f_code.co_name != "<genexpr>" and next(calls) == call:
            action()

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def test_ctrl_c_anywhere_in_generate_leaves_the_llm_usable(tiny, oracle, any_platform):
    llm = start(tiny, platform=any_platform, max_num_batched_tokens=24, max_model_len=32)
    params = [greedy(3, frequency_penalty=1), greedy(2, bad_words=["two words"])]
    for call in itertools.count(0, 5):
        prompts = random_prompts(18, 17, seed=call)
        try:
            with striking_at(call, lambda: signal.default_int_handler(signal.SIGINT, None)):
                llm.generate(prompts, params, use_tqdm=False)
            break
        except KeyboardInterrupt:
            assert internals.holds_nothing(llm), f"after call {call}"
            oracle.check(llm.generate(prompts, params, use_tqdm=False), params)
    assert call > 200


def test_a_stream_collected_in_the_middle_of_a_step_harms_no_other(llm, oracle):
    """A stream that was abandoned in a reference cycle is closed at some later allocation."""
    for call in itertools.count(0, 3):
        abandoned = llm.stream("the cat", greedy(6))
        next(abandoned)
        with striking_at(call, abandoned.close):
            outputs = llm.generate(random_prompts(15), greedy(4), use_tqdm=False)
        oracle.check(outputs, greedy(4))
        if list(abandoned):
            break
        assert internals.holds_nothing(llm), f"after call {call}"
    assert call > 100


def test_a_step_that_fails_ends_other_streams_with_its_cause(tiny, site, oracle):
    faults = []

    class Flaky(StaticAttention):
        def attend(self, q, step):
            if faults:
                raise faults.pop()
            return super().attend(q, step)

    llm = start(tiny, platform=site.add_platform(CpuPlatform(kernels=[Flaky])))
    bystander = llm.stream("the", greedy())
    next(bystander)
    faults.append(RuntimeError("the device tripped"))
    with pytest.raises(RuntimeError, match="tripped"):
        llm.generate("the cat", greedy())
    *_, last = bystander
    assert last.outputs[0].finish_reason == "error"
    assert "tripped" in last.outputs[0].stop_reason
    oracle.check(llm.generate("the cat", greedy()), greedy())


@pytest.fixture
def no_collector():
    """Memory must come back with the last reference, not whenever cycles are next collected."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("eager", [True, False], ids=["eager", "graphs"])
def test_a_dropped_llm_leaves_nothing_behind(tiny, site, no_collector, eager):
    caches, alive_at_release = [], []

    class Watched(StaticAttention):
        def allocate(self, num_blocks):
            cache = super().allocate(num_blocks)
            caches.append(weakref.ref(cache[0]))
            return cache

    def release_memory():
        alive_at_release.append(sum(cache() is not None for cache in caches))

    def surroundings():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        process_group = torch.distributed.is_initialized()
        return threading.enumerate(), psutil.Process().children(), handlers, process_group

    site.add_hardware(
        "taped", lambda: GraphPlatform(kernels=[Watched], release_memory=release_memory)
    )
    before = surroundings()
    for _ in range(3):
        llm = start(tiny, platform="taped", enforce_eager=eager)
        llm.generate(["the", "cat"], [greedy(4, prompt_logprobs=1), scripted([7, 8])])
        assert caches[-1]() is not None
        del llm
        assert alive_at_release.pop() == 0
        assert surroundings() == before
