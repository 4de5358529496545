"""The engine and its scheduler, on a simulated device."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.protocol import CacheGroup, Reach
from tests.support.simulation import ADAPTERS, EOS, VOCAB_SIZE, Simulation, answer_to

POLICIES = ["fcfs", "priority", "prefill_first"]
FULL, STATE = CacheGroup(), CacheGroup(recurrent=True, lanes=2, depth=2)
WINDOW, CHUNKS = CacheGroup(Reach(window=6), lanes=2), CacheGroup(Reach(chunk=8))
MIXES = [(FULL, WINDOW), (WINDOW,), (FULL, CHUNKS), (FULL, STATE), (STATE,), (FULL, WINDOW, STATE)]

machines = st.fixed_dictionaries(
    {
        "groups": st.sampled_from([(FULL,), (FULL,), *MIXES]),
        "blocks": st.integers(2, 12),
        "block_size": st.sampled_from([1, 4, 8, 16]),
        "seqs": st.integers(1, 8),
        "budget": st.integers(1, 40),
        "scheduling_policy": st.sampled_from(POLICIES),
        "enable_prefix_caching": st.booleans(),
        "async_scheduling": st.booleans(),
    }
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(machine=machines, rng=st.randoms(use_true_random=True), count=st.integers(1, 16))
def test_every_request_ends_with_the_right_tokens_and_no_block_leaks(machine, rng, count):
    blocks = machine["blocks"] * sum(group.width for group in machine["groups"])
    simulation, texts = (
        Simulation(**machine | {"blocks": blocks}),
        [rng.choices(range(VOCAB_SIZE), k=30)],
    )
    adapters = rng.choice([[None], [None], [None, *ADAPTERS]])
    for _ in range(count):
        # A prompt begins as an earlier prompt and its answer did.
        prompt = rng.choice(texts)[: rng.randint(1, 40)] + [5] * rng.choice([0, 0, 1, 9])
        id_ = simulation.add(
            prompt,
            rng.choice([1, 2, 17, 40, 70]),
            eos_token_ids=frozenset(rng.choice([(), (), (EOS,)])),
            priority=rng.randint(-1, 1),
            cache_salt=rng.choice([None, None, None, "", "a"]),
            adapter=rng.choice(adapters),
        )
        texts.append(prompt + answer_to(simulation.requests[id_]))
        simulation.run(rng.choice([0, 0, 0, 1, 2, 20]))
        if rng.random() < 0.2:
            rng.choice([simulation.abort, simulation.device.doomed.add])(rng.randint(0, id_))
        if rng.random() < 0.05:
            simulation.engine.start_over()
    simulation.finish()


def test_queued_requests_pass_one_that_waits_for_a_slot_and_later_ones_do_not():
    simulation, (a, b, c, _) = Simulation(), ADAPTERS
    _, _, waiter, *queued = (simulation.add([1, 2], 10, adapter=x) for x in (a, b, c, a, b, None))
    simulation.run(1)
    later, plain = (simulation.add([3, 4], 30, adapter=x) for x in (a, None))
    simulation.finish()
    starts = {id_: steps[0] for id_, steps in simulation.device.admissions.items()}
    assert [starts[id_] for id_ in queued] == [0, 0, 0]
    assert starts[plain] < 10 <= starts[waiter] <= starts[later] <= 12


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


def test_windows_hold_only_what_is_in_reach():
    """Five layers in six have windows of 1,024 tokens, and the request has 32,000."""
    groups = FULL, CacheGroup(Reach(window=1024), lanes=5)
    simulation = Simulation(blocks=1600, block_size=128, budget=8192, groups=groups, checks=False)
    simulation.add([1] * 32_000, 300)
    scheduler, held = simulation.engine.scheduler, []
    simulation.run(4)
    while scheduler.sequences:
        held.append(1600 - scheduler.pool.num_free)
        simulation.run(1)
    assert len(held) > 256
    assert max(held) < 6 * 32_000 / 128 / 4


@pytest.mark.parametrize("groups", MIXES)
def test_a_repeated_prompt_is_computed_once_whatever_the_layers(groups):
    simulation = Simulation(blocks=200, groups=groups)
    for _ in range(3):
        simulation.add([1, 2] * 20 + [3], 1)
    simulation.finish()
    assert [simulation.computed(i) for i in range(3)] == [41, 1, 1]


def test_recurrent_state_is_kept_where_requests_are_seen_to_part():
    simulation = Simulation(blocks=400, groups=(FULL, STATE))
    for i in range(4):
        simulation.add([9] * 24 + [i] * 10, 1)
    simulation.finish()
    assert [simulation.computed(i) for i in range(4)] == [34, 34, 10, 10]


def test_a_long_answer_leaves_few_states_and_the_next_turn_resumes_from_one():
    simulation = Simulation(blocks=400, groups=(FULL, STATE))
    simulation.add([1, 2], 200)
    simulation.run(1000)
    assert sum(group == 1 for group, _ in simulation.engine.scheduler.pool.cached) == 3
    simulation.add([1, 2, *simulation.answers[0], 7], 1)
    simulation.finish()
    assert simulation.computed(1) == 203 - 192
