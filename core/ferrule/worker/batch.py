"""The running requests as the worker knows them: tables with one row for each."""

from collections.abc import Mapping

import numpy as np

from ferrule.backend import Ints, Layout, Shape
from ferrule.protocol import Limits, StepPlan

# Attention gains from reading a shared prefix once only if that spares it this many tokens.
_WORTH_SHARING = 8192
MIN_SHARING_TOKENS = 2 * _WORTH_SHARING
"""A step that reads fewer is never marked as sharing a prefix."""

Lane = tuple[int, int]
"""A cache group, and one of its lanes."""


class Batch:
    """The row after the last is the padding's: one dummy sequence, in blocks of its own."""

    def __init__(self, limits: Limits, max_context: int, padding_blocks: int) -> None:
        self.block_size = limits.block_size
        self.spare_row = limits.max_num_seqs
        self._groups = limits.groups
        self._tables = [
            np.zeros((group.lanes, self.spare_row + 1, self.columns(i, max_context)), np.int32)
            for i, group in enumerate(self._groups)
        ]
        for table in self._tables if padding_blocks else ():
            table[:, -1] = limits.num_blocks + np.arange(table.shape[2]) % padding_blocks
        self._last_rows = np.empty(0, np.int32)
        self._known = np.zeros(self.spare_row, np.int32)
        self._token_ids: dict[int, Ints] = {}

    def columns(self, group: int, context: int) -> int:
        """Of a block table."""
        if self._groups[group].recurrent:
            return 2 * self._groups[group].depth
        return -(-context // self.block_size)

    def update(self, plan: StepPlan) -> None:
        for group, table in zip(self._groups, self._tables, strict=True):
            if group.recurrent:  # the state that the last step wrote is the one to read
                rows, depth = self._last_rows, group.depth
                table[:, rows, :depth] = table[:, rows, depth:]
        self._last_rows = plan.rows
        for admission in plan.admitted:
            row = admission.row
            self._known[row] = len(admission.token_ids)
            self._token_ids[row] = admission.token_ids
        for row, index, first, blocks in plan.grants:
            group = self._groups[index]
            entries = np.array(blocks).reshape(-1, group.lanes, group.depth)
            columns = slice(first * group.depth, (first + len(entries)) * group.depth)
            self._tables[index][:, row, columns] = entries.swapaxes(0, 1).reshape(group.lanes, -1)

    def shape(self, plan: StepPlan) -> Shape:
        """Without padding."""
        decode = plan.num_decodes == len(plan.rows)
        lengths = plan.starts + plan.counts
        shared = decode and self._shares_much(plan.rows, lengths)
        return Shape(int(plan.counts.sum()), len(plan.rows), int(lengths.max()), decode, shared)

    def sampling_rows(self, plan: StepPlan) -> Ints:
        """The plan's rows, with the spare one for each request that is still within its prompt."""
        done = plan.starts + plan.counts >= self._known[plan.rows]
        return np.where(done, plan.rows, self.spare_row)

    def prompt_tokens(self, plan: StepPlan) -> list[Ints]:
        """The tokens of the rows that follow the decoding ones."""
        rest = slice(plan.num_decodes, None)
        spans = zip(plan.rows[rest], plan.starts[rest], plan.counts[rest], strict=True)
        return [self._token_ids[row][start : start + count] for row, start, count in spans]

    def lay_out(self, plan: StepPlan, shape: Shape, outs: Mapping[Lane, Layout[Ints]]) -> None:
        """The layouts have their own slots and block tables, and share the rest."""
        out = next(iter(outs.values()))
        rows, starts, counts = plan.rows, plan.starts, plan.counts
        if dummies := shape.requests - len(rows):
            # Each dummy request takes the next token of the dummy sequence, and the last the rest.
            rows = np.concatenate([rows, np.full(dummies, self.spare_row, np.int32)])
            starts = np.concatenate([starts, np.arange(dummies, dtype=np.int32)])
            counts = np.concatenate([counts, np.ones(dummies, np.int32)])
            counts[-1] += shape.tokens - counts.sum()
        out.query_starts[0] = 0
        counts.cumsum(out=out.query_starts[1:])
        out.lengths[:] = starts + counts
        out.positions[:] = (starts - out.query_starts[:-1]).repeat(counts) + np.arange(shape.tokens)
        index, offset = np.divmod(out.positions, self.block_size)
        owners = rows.repeat(counts)
        for (group, lane), out in outs.items():
            table = self._tables[group][lane]
            out.block_table[:] = table[rows, : out.block_table.shape[1]]
            if not self._groups[group].recurrent:
                out.slots[:] = table[owners, index] * self.block_size + offset

    def slots(self, row: int, end: int) -> Ints:
        """Of a row's first tokens, in the first lane."""
        index, offset = np.divmod(np.arange(end), self.block_size)
        return self._tables[0][0, row, index] * self.block_size + offset

    def _shares_much(self, rows: Ints, lengths: Ints) -> bool:
        """Estimates from one block of each request: equal blocks mean equal prefixes up to them."""
        if self._groups[0].recurrent or len(rows) < 2:
            return False
        if (total := int(lengths.sum())) < MIN_SHARING_TOKENS:
            return False
        index = lengths // (2 * self.block_size)
        index = (1 << np.log2(index + 1).astype(np.int32)) - 1  # so that similar lengths agree
        _, first = np.unique(self._tables[0][0, rows, index], return_index=True)
        return bool(lengths[first].sum() < total - max(_WORTH_SHARING, total // 4))
