"""The scheduler's record of each request."""

from dataclasses import dataclass

import numpy as np

from ferrule.engine.lease import Lease
from ferrule.protocol import Ints, Limits, Request


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    rank: tuple[int, int]
    """The lowest is served first, and the highest preempted first."""
    lease: Lease
    token_ids: Ints
    """The prompt and the output, as of the last time that it waited."""
    row: int | None = None


class Running:
    """The running sequences, as columns with a row for each: a decode step is array work."""

    def __init__(self, limits: Limits) -> None:
        def column() -> Ints:
            return np.zeros(limits.max_num_seqs, np.int32)

        self.rows = np.empty(0, np.int32)
        """Those in use, the oldest first."""
        self.sequences: dict[int, Sequence] = {}
        self.request_ids = np.full(limits.max_num_seqs, -1, np.int64)
        self.token_ids = np.zeros((limits.max_num_seqs, limits.max_model_len), np.int32)
        self.known = column()
        """Tokens whose ids the host has."""
        self.computed = column()
        """Tokens whose keys and values exist, or will once the planned steps have run."""
        self.prefill = column()
        """Tokens known at admission. Once they are computed, the sequence decodes."""
        self.max_length = column()
        self.room = column()
        """The end of the last step for which it was given blocks."""
        self._free = list(reversed(range(limits.max_num_seqs)))

    @property
    def full(self) -> bool:
        return not self._free

    @property
    def next_row(self) -> int:
        return self._free[-1]

    def add(self, sequence: Sequence, num_cached: int) -> None:
        row = sequence.row = self._free.pop()
        self.rows = np.append(self.rows, np.int32(row))
        self.sequences[row] = sequence
        self.request_ids[row] = sequence.request.id
        self.known[row] = self.prefill[row] = length = len(sequence.token_ids)
        self.token_ids[row, :length] = sequence.token_ids
        self.computed[row] = self.room[row] = num_cached
        self.max_length[row] = sequence.request.max_length

    def remove(self, row: int) -> None:
        sequence = self.sequences.pop(row)
        sequence.token_ids, sequence.row = self.token_ids[row, : self.known[row]].copy(), None
        self.rows = self.rows[self.rows != row]
        self.request_ids[row] = -1
        self._free.append(row)
