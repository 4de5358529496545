"""Decides which tokens each step computes, and who holds which blocks."""

import heapq

import numpy as np

from ferrule.config import Policy
from ferrule.engine.blocks import BlockKeys, BlockPool
from ferrule.engine.sequences import Running, Sequence
from ferrule.protocol import Admission, Ints, Limits, Load, Request, StepPlan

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
        self._waiting: list[tuple[tuple[int, int], int]] = []  # a heap of (rank, request id)
        self._arrivals = 0

    @property
    def load(self) -> Load:
        running, usage = len(self.running.rows), 1 - self.pool.num_free / self.limits.num_blocks
        return Load(running, len(self.sequences) - running, usage, self.num_preemptions)

    def add(self, request: Request) -> None:
        self._arrivals += 1
        rank = (request.priority if self._policy == "priority" else 0, self._arrivals)
        keys = BlockKeys(request, self.limits.block_size)
        self.sequences[request.id] = Sequence(request, rank, keys, request.prompt)
        heapq.heappush(self._waiting, (rank, request.id))

    def remove(self, request_id: int) -> None:
        """Ends a request. A step in flight may still write to its blocks, but runs first."""
        sequence = self.sequences.pop(request_id, None)
        if sequence and sequence.row is not None:
            self._release(sequence.row)

    def plan(self, *, may_preempt: bool) -> StepPlan | None:
        """The next step, which must then run. None if nothing can, or not without preempting."""
        running, budget = self.running, self.limits.max_num_batched_tokens
        decodes = self._decoding()
        while len(outgrown := self._outgrown(decodes)) > self.pool.num_free:
            if not may_preempt:
                return None
            self._preempt()
            decodes = self._decoding()
        new_blocks = [self._grow(row) for row in outgrown.tolist()]

        if self._policy != "prefill_first":
            budget -= len(decodes)
        chunks, admitted = self._prefill(budget)
        decodes = decodes[: self.limits.max_num_batched_tokens - sum(chunks.values())]
        running.computed[decodes] += 1
        self._publish(decodes)

        rows = np.concatenate([decodes, np.fromiter(chunks, np.int32)])
        if not len(rows):
            return None
        counts = np.ones(len(rows), np.int32)
        counts[len(decodes) :] = list(chunks.values())
        starts = running.computed[rows] - counts
        return StepPlan(rows, starts, counts, len(decodes), admitted, new_blocks)

    def _decoding(self) -> Ints:
        """The rows that are past their prompts, and will want another token."""
        running, rows = self.running, self.running.rows
        computed = running.computed[rows]
        return rows[(computed >= running.prefill[rows]) & (computed + 1 < running.max_length[rows])]

    def _outgrown(self, rows: Ints) -> Ints:
        running = self.running
        return rows[running.computed[rows] == running.num_blocks[rows] * self.limits.block_size]

    def _grow(self, row: int) -> tuple[int, int, int]:
        blocks = self.running.sequences[row].blocks
        blocks.append(self.pool.allocate())
        self.running.num_blocks[row] += 1
        return row, len(blocks) - 1, blocks[-1]

    def _prefill(self, budget: int) -> tuple[dict[int, int], list[Admission]]:
        """Spends the budget on unfinished prompts, then on new ones. Returns tokens by row."""
        running, chunks, admitted = self.running, {}, []
        rows = running.rows
        unfinished = rows[running.computed[rows] < running.prefill[rows]].tolist()
        while budget > 0:
            if unfinished:
                row = unfinished.pop(0)
            elif admission := self._admit():
                admitted.append(admission)
                row = admission.row
            else:
                break
            chunks[row] = min(budget, int(running.prefill[row] - running.computed[row]))
            budget -= chunks[row]
            running.computed[row] += chunks[row]
            self._publish(np.array([row], np.int32))  # the next request may share these already
        return chunks, admitted

    def _admit(self) -> Admission | None:
        """Gives the first waiting request a row, and blocks for all the tokens that it has."""
        while self._waiting and self._waiting[0][1] not in self.sequences:
            heapq.heappop(self._waiting)  # aborted
        if not self._waiting or self.running.full:
            return None
        sequence, size = self.sequences[self._waiting[0][1]], self.limits.block_size
        request, length = sequence.request, len(sequence.token_ids)
        cached = []
        if self._prefix_caching and not request.scores_prompt(length):
            # The last token is always computed, since its logits are needed.
            cached = self.pool.match(sequence.keys.of(sequence.token_ids, 0, (length - 1) // size))
        wanted = -(-min(length + LOOKAHEAD, request.max_length) // size) - len(cached)
        if wanted + self.pool.num_idle(cached) + self._growth() > self.pool.num_free:
            return None
        heapq.heappop(self._waiting)
        self.pool.share(cached)
        fresh = [self.pool.allocate() for _ in range(len(cached), -(-length // size))]
        sequence.blocks = cached + fresh
        row = self.running.add(sequence, len(cached), size)
        return Admission(row, request, sequence.token_ids, list(sequence.blocks))

    def _growth(self) -> int:
        """The blocks that the running requests will need within the lookahead."""
        running, rows = self.running, self.running.rows
        lengths = np.minimum(running.known[rows] + LOOKAHEAD, running.max_length[rows])
        return int((-(-lengths // self.limits.block_size) - running.num_blocks[rows]).sum())

    def _publish(self, rows: Ints) -> None:
        """Enters these rows' newly filled blocks in the prefix cache."""
        if not self._prefix_caching:
            return
        running = self.running
        filled = np.minimum(running.computed[rows], running.known[rows]) // self.limits.block_size
        for i in (filled > running.num_published[rows]).nonzero()[0]:
            row, end = rows[i], filled[i]
            sequence, first = running.sequences[row], running.num_published[row]
            keys = sequence.keys.of(running.token_ids[row], first, end)
            for block, key in zip(sequence.blocks[first:end], keys, strict=True):
                self.pool.publish(block, key)
            running.num_published[row] = end

    def _preempt(self) -> None:
        row, victim = max(self.running.sequences.items(), key=lambda item: item[1].rank)
        self._release(row)
        heapq.heappush(self._waiting, (victim.rank, victim.request.id))
        self.num_preemptions += 1

    def _release(self, row: int) -> None:
        sequence = self.running.sequences[row]
        self._publish(np.array([row], np.int32))
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        self.running.remove(row)
