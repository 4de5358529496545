"""Decides which tokens each step computes, and who holds which blocks."""

import numpy as np

from ferrule.config import Policy
from ferrule.engine.blocks import BlockPool
from ferrule.engine.lease import Lease
from ferrule.engine.sequences import Running, Sequence
from ferrule.engine.waiting import Waiting
from ferrule.protocol import Admission, Grant, Ints, Limits, Load, Request, StepPlan

# A request is admitted only if every running one can then grow by this many tokens. Otherwise a
# full cache would resume requests only to evict them again.
LOOKAHEAD = 16


class Scheduler:
    def __init__(self, limits: Limits, policy: Policy, prefix_caching: bool) -> None:
        self.limits, self._policy, self._prefix_caching = limits, policy, prefix_caching
        self.pool = BlockPool(limits.num_blocks)
        self.running = Running(limits)
        self.sequences: dict[int, Sequence] = {}
        self.num_preemptions = 0
        self._waiting = Waiting(self.sequences, limits.max_loras)
        self._arrivals = 0
        self._width = sum(group.width for group in limits.groups if not group.recurrent)

    @property
    def load(self) -> Load:
        running, usage = len(self.running.rows), 1 - self.pool.num_free / self.limits.num_blocks
        return Load(running, len(self.sequences) - running, usage, self.num_preemptions)

    def add(self, request: Request) -> None:
        self._arrivals += 1
        rank = (request.priority if self._policy == "priority" else 0, self._arrivals)
        lease = Lease(self.pool, self.limits, request, self._prefix_caching)
        self.sequences[request.id] = Sequence(request, rank, lease, request.prompt)
        self._waiting.add(self.sequences[request.id])

    def remove(self, request_id: int) -> None:
        """Ends a request. A step in flight may still write to its blocks, but runs first."""
        sequence = self.sequences.pop(request_id, None)
        if sequence and sequence.row is not None:
            self._release(sequence.row)

    def start_over(self) -> None:
        """Every request waits again, and nothing in the cache is trusted."""
        for row, sequence in list(self.running.sequences.items()):
            self._release(row)
            self._waiting.add(sequence)
        self.pool.forget()

    def plan(self, *, may_preempt: bool) -> StepPlan | None:
        """The next step, which must then run. None if nothing can, or not without preempting."""
        running, limit = self.running, self.limits.max_num_batched_tokens
        while True:
            decodes = self._decoding()
            budget = limit - len(decodes) * (self._policy != "prefill_first")
            chunks = self._unfinished(budget)
            # Only at the edge of a block does a decoding row need more than array work.
            edges = decodes[running.computed[decodes] % self.limits.block_size == 0].tolist()
            counts = dict.fromkeys(edges, 1) | chunks
            if self._missing(counts) <= self.pool.num_free:
                break
            if not may_preempt:
                return None
            self._preempt()

        grants = [grant for row, count in counts.items() for grant in self._grow(row, count)]
        for row in counts:
            grants += self._lease(row).checkpoint(row, self._publish(row))
        for row, count in chunks.items():
            self._advance(row, count)
        admitted = self._admit(budget - sum(chunks.values()), chunks, grants)
        decodes = decodes[: limit - sum(chunks.values())]
        running.computed[decodes] += 1
        # Last, so that no block that this step reads is given to another row within it.
        for row in counts | chunks:
            if running.computed[row] == running.room[row]:  # or the budget has left it out
                self._lease(row).trim(int(running.computed[row]))

        rows = np.concatenate([decodes, np.fromiter(chunks, np.int32)])
        if not len(rows):
            return None
        sizes = np.ones(len(rows), np.int32)
        sizes[len(decodes) :] = list(chunks.values())
        return StepPlan(rows, running.computed[rows] - sizes, sizes, len(decodes), admitted, grants)

    def _decoding(self) -> Ints:
        """The rows that are past their prompts, and will want another token."""
        running, rows = self.running, self.running.rows
        computed = running.computed[rows]
        return rows[(computed >= running.prefill[rows]) & (computed + 1 < running.max_length[rows])]

    def _unfinished(self, budget: int) -> dict[int, int]:
        """Spends the budget on the prompts that have begun. Returns tokens by row."""
        running, rows, chunks = self.running, self.running.rows, {}
        for row in rows[running.computed[rows] < running.prefill[rows]].tolist():
            if budget > 0:
                chunks[row] = self._chunk(row, budget)
                budget -= chunks[row]
        return chunks

    def _chunk(self, row: int, budget: int) -> int:
        start, last = int(self.running.computed[row]), int(self.running.prefill[row])
        return self._lease(row).stop(start, min(start + budget, last), last) - start

    def _admit(self, budget: int, chunks: dict[int, int], grants: list[Grant]) -> list[Admission]:
        """Spends the budget on waiting requests, and adds to the chunks and the grants."""
        running, admitted = self.running, []
        while budget > 0 and not running.full and (sequence := self._waiting.first()):
            request, token_ids, row = sequence.request, sequence.token_ids, running.next_row
            # The last token is always computed, since its logits are needed.
            reusable = token_ids[: 0 if request.scores_prompt(len(token_ids)) else -1]
            end = min(len(token_ids) + LOOKAHEAD, request.max_length)
            begun = sequence.lease.begin(row, reusable, end, self.pool.num_free - self._growth())
            if begun is None:
                break
            num_cached, shared = begun
            running.add(sequence, num_cached)
            admitted.append(Admission(row, request, token_ids, self._waiting.take()))
            chunks[row] = self._chunk(row, budget)
            budget -= chunks[row]
            grants += shared + self._grow(row, chunks[row])
            self._advance(row, chunks[row])
        return admitted

    def _growth(self) -> int:
        """The blocks that the running requests will need within the lookahead."""
        running, rows, size = self.running, self.running.rows, self.limits.block_size
        lengths = np.minimum(running.known[rows] + LOOKAHEAD, running.max_length[rows])
        return int((-(-lengths // size) + running.room[rows] // -size).sum()) * self._width

    def _lease(self, row: int) -> Lease:
        return self.running.sequences[row].lease

    def _missing(self, counts: dict[int, int]) -> int:
        computed = self.running.computed
        return sum(self._lease(row).missing(int(computed[row]) + n) for row, n in counts.items())

    def _grow(self, row: int, count: int) -> list[Grant]:
        self.running.room[row] = end = int(self.running.computed[row]) + count
        return self._lease(row).grow(row, end)

    def _advance(self, row: int, count: int) -> None:
        """Past a chunk of a prompt, whose blocks the next request to be admitted may share."""
        self.running.computed[row] += count
        self._publish(row)

    def _publish(self, row: int) -> Ints:
        """Returns the tokens that are both known and computed."""
        running = self.running
        token_ids = running.token_ids[row, : min(running.computed[row], running.known[row])]
        self._lease(row).publish(token_ids)
        return token_ids

    def _preempt(self) -> None:
        row, victim = max(self.running.sequences.items(), key=lambda item: item[1].rank)
        self._release(row)
        self._waiting.add(victim)
        self.num_preemptions += 1

    def _release(self, row: int) -> None:
        self._publish(row)
        self._lease(row).release()
        self._waiting.release(self.running.sequences[row].request)
        self.running.remove(row)
