"""The engine and its scheduler, over an executor that simulates what the KV blocks hold."""

import itertools
import zlib
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule import SamplingParams
from ferrule.config import EngineConfig
from ferrule.engine.engine import Engine
from ferrule.protocol import Finish, Limits, Request, StepResult

VOCAB_SIZE, EOS = 24, 0
POLICIES = ["fcfs", "priority", "prefill_first"]


def next_token(token_ids):
    return zlib.crc32(bytes(token_ids)) % VOCAB_SIZE


def answer_to(request):
    token_ids = request.prompt.tolist()
    while len(token_ids) < request.max_length:
        token_ids.append(next_token(token_ids))
        if token_ids[-1] in request.eos_token_ids:
            break
    return token_ids[len(request.prompt) :]


class SimulatedDevice:
    """A slot holds all that shaped it, and each step checks every slot that it would attend to."""

    def __init__(self, limits):
        self.limits = limits
        self.steps = []
        """For each step, the tokens that it computed by request id."""
        self.admissions = defaultdict(list)
        """The steps at which each request was admitted."""
        self.doomed = set()
        """These fail at their next step, as if a logits processor had raised."""
        self._rows, self._slots = {}, {}

    def submit(self, plan):
        assert len(set(plan.rows)) == len(plan.rows) <= self.limits.max_num_seqs
        assert plan.counts.min() >= 1
        assert plan.counts.sum() <= self.limits.max_num_batched_tokens
        self._update(plan)
        rows = [self._rows[row] for row in plan.rows]
        spans = list(zip(rows, plan.starts, plan.starts + plan.counts, strict=True))
        assert all(start + 1 == len(row.token_ids) for row, start, _ in spans[: plan.num_decodes])
        self.steps.append({row.request.id: end - start for row, start, end in spans})

        writes = [self._entry(row, i) for row, start, end in spans for i in range(start, end)]
        assert len(dict(writes)) == len(writes), "two tokens share a slot"
        self._slots.update(writes)
        sampled = np.array([self._sample(row, end) for row, _, end in spans], np.int32)
        errors = dict.fromkeys(self.doomed & self.steps[-1].keys(), Finish("error", "doomed"))
        return SimpleNamespace(wait=lambda: StepResult(sampled, errors=errors))

    def _update(self, plan):
        for new in plan.admitted:
            self.admissions[new.request.id].append(len(self.steps))
            self._rows[new.row] = SimpleNamespace(
                request=new.request,
                token_ids=new.token_ids.tolist(),
                blocks=dict(enumerate(new.blocks)),
            )
        for row, index, block in plan.new_blocks:
            self._rows[row].blocks[index] = block

    def _entry(self, row, position):
        index, offset = divmod(position, self.limits.block_size)
        assert 0 <= row.blocks[index] < self.limits.num_blocks
        assert position < len(row.token_ids)
        return (row.blocks[index], offset), (row.request.cache_salt, row.token_ids[: position + 1])

    def _sample(self, row, length):
        for slot, content in (self._entry(row, position) for position in range(length)):
            assert self._slots.get(slot) == content
        if length < len(row.token_ids):
            return EOS  # void, and harmful if it were believed
        row.token_ids.append(next_token(row.token_ids))
        return row.token_ids[-1]


class Simulation:
    def __init__(self, *, blocks=64, block_size=4, seqs=8, budget=64, **options):
        limits = Limits(VOCAB_SIZE, blocks * block_size, seqs, budget, block_size, blocks)
        self.device = SimulatedDevice(limits)
        self.engine = Engine(EngineConfig(model="simulated", **options), self.device)
        self.requests, self.answers, self.finished = [], defaultdict(list), {}
        self.aborted = set()

    def add(self, prompt, max_tokens, **fields):
        limit, id_ = self.device.limits.max_model_len, len(self.requests)
        prompt = np.array(prompt[: limit - 1], np.int32)
        max_length = min(len(prompt) + max_tokens, limit)
        self.requests.append(Request(id_, prompt, SamplingParams(), 0, max_length, **fields))
        self.engine.add(self.requests[-1])
        return id_

    def abort(self, request_id):
        self.aborted.add(request_id)
        self.engine.abort(request_id)

    def run(self, steps):
        for _ in itertools.takewhile(lambda _: self.engine.busy, range(steps)):
            output = self.engine.step()
            assert (self.aborted | self.finished.keys()).isdisjoint(output.request_ids)
            for request_id, token_id in zip(output.request_ids, output.token_ids, strict=True):
                self.answers[request_id].append(token_id)
            self.finished |= output.finished

    def finish(self):
        """Every request ends with the right tokens, and every block comes back exactly once."""
        self.run(10_000)
        assert not self.engine.busy
        for request in self.requests:
            answer, expected = self.answers[request.id], answer_to(request)
            if request.id in self.aborted or self.finished[request.id].reason == "error":
                assert request.id in self.aborted | self.device.doomed
                assert answer == expected[: len(answer)]
            else:
                reason = "stop" if expected[-1] in request.eos_token_ids else "length"
                assert (answer, self.finished[request.id]) == (expected, Finish(reason))
        pool = self.engine.scheduler.pool
        free = [pool.allocate() for _ in range(pool.num_free)]
        assert sorted(free) == list(range(self.device.limits.num_blocks))


machines = st.fixed_dictionaries(
    {
        "blocks": st.integers(2, 12),
        "block_size": st.sampled_from([1, 4, 8, 16]),
        "seqs": st.integers(1, 8),
        "budget": st.integers(1, 40),
        "scheduling_policy": st.sampled_from(POLICIES),
        "enable_prefix_caching": st.booleans(),
        "async_scheduling": st.booleans(),
    }
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(machine=machines, rng=st.randoms(use_true_random=True), count=st.integers(1, 16))
def test_every_request_ends_with_the_right_tokens_and_no_block_leaks(machine, rng, count):
    simulation, texts = Simulation(**machine), [rng.choices(range(VOCAB_SIZE), k=30)]
    for _ in range(count):
        # A prompt begins as an earlier prompt and its answer did.
        prompt = rng.choice(texts)[: rng.randint(1, 40)] + [5] * rng.choice([0, 0, 1, 9])
        id_ = simulation.add(
            prompt,
            rng.choice([1, 2, 17, 40, 70]),
            eos_token_ids=frozenset(rng.choice([(), (), (EOS,)])),
            priority=rng.randint(-1, 1),
            cache_salt=rng.choice([None, None, None, "", "a"]),
        )
        texts.append(prompt + answer_to(simulation.requests[id_]))
        simulation.run(rng.choice([0, 0, 0, 1, 2, 20]))
        if rng.random() < 0.2:
            rng.choice([simulation.abort, simulation.device.doomed.add])(rng.randint(0, id_))
    simulation.finish()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("steps", range(8))
def test_an_abort_at_any_step_spares_a_request_that_shares_its_blocks(steps, overlap):
    simulation = Simulation(budget=5, async_scheduling=overlap)
    writer, _ = (simulation.add([1, 2, 3] * 6, 8) for _ in range(2))
    simulation.run(steps)
    simulation.abort(writer)
    simulation.abort(writer)
    simulation.add([4] * 9, 8)  # takes the row and the blocks, perhaps under a step in flight
    simulation.finish()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_no_request_is_resumed_only_to_be_evicted(policy, overlap):
    simulation = Simulation(
        blocks=18, block_size=16, budget=16, scheduling_policy=policy, async_scheduling=overlap
    )
    for i in range(8):
        simulation.add([i] * (20 + i), 64)
    simulation.finish()
    steps, admissions = simulation.device.steps, simulation.device.admissions
    stays = [
        sum(id_ in step for step in steps[admitted:readmitted])
        for id_, times in admissions.items()
        for admitted, readmitted in itertools.pairwise(times)
    ]
    assert stays
    assert min(stays) >= 8


@pytest.mark.parametrize(
    ("policy", "order"),
    [("fcfs", [0, 1, 2, 3]), ("prefill_first", [0, 1, 2, 3]), ("priority", [2, 1, 3, 0])],
)
def test_the_policy_orders_the_queue(policy, order):
    simulation = Simulation(seqs=1, scheduling_policy=policy)
    for priority in 5, 0, -1, 0:
        simulation.add([1], 3, priority=priority)
    simulation.finish()
    assert list(simulation.finished) == order


@pytest.mark.parametrize(("policy", "victim"), [("fcfs", 1), ("priority", 0)])
def test_the_policy_picks_whom_to_preempt(policy, victim):
    simulation = Simulation(blocks=16, scheduling_policy=policy)
    simulation.add([1], 50, priority=1)
    simulation.run(1)
    simulation.add([2], 50, priority=0)
    simulation.finish()
    assert [id_ for id_, at in simulation.device.admissions.items() if len(at) > 1] == [victim]


@pytest.mark.parametrize(
    ("policy", "steps"),
    [
        ("fcfs", [{0: 1, 1: 7}, {0: 1, 1: 7}, {0: 1, 1: 6}]),
        ("prefill_first", [{1: 8}, {1: 8}, {0: 1, 1: 4}]),
    ],
)
def test_the_policy_divides_a_step_between_decodes_and_a_long_prompt(policy, steps):
    simulation = Simulation(budget=8, scheduling_policy=policy, async_scheduling=False)
    simulation.add([1], 10)
    simulation.run(1)
    simulation.add([2] * 20, 1)
    simulation.finish()
    assert simulation.device.steps[1:4] == steps


@pytest.mark.parametrize(("overlap", "submitted"), [(False, 1), (True, 2)])
def test_overlap_submits_the_next_step_before_waiting_for_this_one(overlap, submitted):
    simulation = Simulation(async_scheduling=overlap)
    simulation.add([1], 10)
    simulation.run(1)
    assert len(simulation.device.steps) == submitted


def test_requests_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation()
    for i in range(3):
        simulation.add([9] * 12 + [i], 1)
    simulation.finish()
    assert simulation.device.steps == [{0: 13, 1: 1, 2: 1}]
