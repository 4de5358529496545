"""The engine over an executor that simulates what the cache's blocks hold."""

import itertools
import zlib
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from ferrule import SamplingParams
from ferrule.config import EngineConfig
from ferrule.engine.engine import Engine
from ferrule.protocol import (
    Adapter,
    CacheGroup,
    Finish,
    Limits,
    Request,
    StepResult,
    longest_request,
)

VOCAB_SIZE, EOS, MAX_LORAS = 24, 0, 2
ADAPTERS = [Adapter("", "", 0, digest=name) for name in (b"a", b"b", b"c", b"d")]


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

    def __init__(self, limits, checks):
        self.limits, self._checks = limits, checks
        self.steps = []
        """For each step, the tokens that it computed by request id."""
        self.admissions = defaultdict(list)
        """The steps at which each request was admitted."""
        self.doomed = set()
        """These fail at their next step, as if a logits processor had raised."""
        self._rows, self._slots, self._adapters = {}, {}, {}

    def submit(self, plan):
        assert len(set(plan.rows)) == len(plan.rows) <= self.limits.max_num_seqs
        assert plan.counts.min() >= 1
        assert plan.counts.sum() <= self.limits.max_num_batched_tokens
        self._update(plan)
        rows = [self._rows[row] for row in plan.rows]
        assert all(self._adapters.get(row.slot) == row.request.adapter for row in rows)
        spans = list(zip(rows, plan.starts, plan.starts + plan.counts, strict=True))
        assert all(start + 1 == len(row.token_ids) for row, start, _ in spans[: plan.num_decodes])
        self.steps.append({row.request.id: end - start for row, start, end in spans})

        if self._checks:
            self._compute(spans)
        sampled = np.array([self._sample(row, end) for row, _, end in spans], np.int32)
        errors = dict.fromkeys(self.doomed & self.steps[-1].keys(), Finish("error", "doomed"))
        return SimpleNamespace(wait=lambda: StepResult(sampled, errors=errors))

    def _update(self, plan):
        for new in plan.admitted:
            self.admissions[new.request.id].append(len(self.steps))
            self._rows[new.row] = SimpleNamespace(
                request=new.request, token_ids=new.token_ids.tolist(), entries={}, slot=new.slot
            )
            assert -1 <= new.slot < self.limits.max_loras
            self._adapters[new.slot] = new.request.adapter
        for row, group, first, blocks in plan.grants:
            assert all(0 <= block < self.limits.num_blocks for block in blocks)
            width = self.limits.groups[group].width
            for i in range(len(blocks) // width):
                self._rows[row].entries[group, first + i] = blocks[i * width : (i + 1) * width]

    def _compute(self, spans):
        """Attention reads after all the step's writes, and recurrent layers before any."""
        early, writes, late = [], [], []
        for (row, start, end), (i, group) in itertools.product(
            spans, enumerate(self.limits.groups)
        ):
            if group.recurrent:
                source, target = row.entries[i, 0], row.entries[i, 1]
                read = self._state(row, i, source, start) if start else []
                early += read
                late += read if source != target else []  # nobody may write it meanwhile
                writes += self._state(row, i, target, end)
                row.entries[i, 0] = target
            else:
                writes += self._tokens(row, i, range(start, end))
                late += self._tokens(row, i, range(group.reach.oldest(int(start)), end))
        assert all(self._slots.get(slot) == content for slot, content in early)
        assert len(dict(writes)) == len(writes), "two writes share a slot"
        self._slots.update(writes)
        assert all(self._slots.get(slot) == content for slot, content in late)

    def _tokens(self, row, group, positions):
        size = self.limits.block_size
        return [
            ((block, position % size), (group, lane, _past(row, position + 1)))
            for position in positions
            for lane, block in enumerate(row.entries[group, position // size])
        ]

    def _state(self, row, group, blocks, length):
        slots = itertools.product(blocks, range(self.limits.block_size))
        return [(slot, (group, i, _past(row, length))) for i, slot in enumerate(slots)]

    def _sample(self, row, length):
        if length < len(row.token_ids):
            return EOS  # void, and harmful if it were believed
        row.token_ids.append(next_token(row.token_ids))
        return row.token_ids[-1]


def _past(row, length):
    assert length <= len(row.token_ids)
    return row.request.cache_salt, row.request.adapter, row.token_ids[:length]


class Simulation:
    def __init__(
        self, *, blocks=64, block_size=4, seqs=8, budget=64, groups=None, checks=True, **options
    ):
        groups = groups or (CacheGroup(),)
        longest = longest_request(groups, blocks, block_size, budget, blocks * block_size)
        limits = Limits(VOCAB_SIZE, longest, seqs, budget, block_size, blocks, groups, MAX_LORAS)
        self.device = SimulatedDevice(limits, checks)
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

    def computed(self, request_id):
        return sum(step.get(request_id, 0) for step in self.device.steps)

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
        assert not pool.promised
        free = pool.allocate(pool.num_free).blocks
        assert sorted(free) == list(range(self.device.limits.num_blocks))
