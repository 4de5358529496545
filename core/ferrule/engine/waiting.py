"""The requests that have no row yet, and the slots for adapters that some of them wait for."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Mapping

from ferrule.engine.sequences import Sequence
from ferrule.protocol import Request


class Waiting:
    """A request whose adapter can have no slot steps aside until one is free.

    Those that were here by then may pass it. Later ones with adapters may not, or it could starve.
    """

    def __init__(self, sequences: Mapping[int, Sequence], num_slots: int) -> None:
        self._sequences = sequences
        self._heap: list[tuple[tuple[int, int], int]] = []  # of (rank, request id)
        self._aside: list[tuple[tuple[int, int], int]] = []
        self._newest = self._last_to_pass = 0
        # By digest, the least recently used first.
        self._slots: OrderedDict[object, int] = OrderedDict((i, i) for i in range(num_slots))
        self._users: Counter[object] = Counter()

    def add(self, sequence: Sequence) -> None:
        self._newest = max(self._newest, sequence.rank[1])
        heapq.heappush(self._heap, (sequence.rank, sequence.request.id))

    def first(self) -> Sequence | None:
        while self._heap:
            if (sequence := self._sequences.get(self._heap[0][1])) is None:
                heapq.heappop(self._heap)  # aborted
            elif self._may_start(sequence):
                return sequence
            else:
                if not self._aside:
                    self._last_to_pass = self._newest
                self._aside.append(heapq.heappop(self._heap))
        return None

    def take(self) -> int:
        """Removes the first, and returns its slot, or -1 if it has no adapter."""
        adapter = self._sequences[heapq.heappop(self._heap)[1]].request.adapter
        if adapter is None:
            return -1
        if adapter.digest not in self._slots:
            idle = next(key for key in self._slots if key not in self._users)
            self._slots[adapter.digest] = self._slots.pop(idle)
        self._users[adapter.digest] += 1
        return self._slots[adapter.digest]

    def release(self, request: Request) -> None:
        """For one that was taken, and runs no more."""
        if (adapter := request.adapter) is None:
            return
        self._users[adapter.digest] -= 1
        if not self._users[adapter.digest]:
            del self._users[adapter.digest]
            self._slots.move_to_end(adapter.digest)
            self._heap += self._aside
            heapq.heapify(self._heap)
            self._aside.clear()

    def _may_start(self, sequence: Sequence) -> bool:
        if (adapter := sequence.request.adapter) is None:
            return True
        if self._aside and sequence.rank[1] > self._last_to_pass:
            return sequence.rank < self._aside[0][0] and adapter.digest in self._users
        return adapter.digest in self._users or len(self._users) < len(self._slots)
