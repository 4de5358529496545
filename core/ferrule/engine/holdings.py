"""One sequence's entries in one cache group. A length counts blocks, and a position tokens."""

from abc import ABC, abstractmethod

from ferrule.engine.blocks import BlockPool, Entry, Key
from ferrule.protocol import Grant, Limits

# A recurrent state is as large as dozens of blocks, so the prefix cache gets few: those that a
# sequence wishes for, if they spare at least this many blocks' work, and others at this stride.
_MIN_GAIN = 2
_STRIDE = 16


class Holding(ABC):
    def __init__(self, pool: BlockPool, limits: Limits, index: int, digests: list[bytes]) -> None:
        """`digests` has one for each full block of tokens, and the lease extends it."""
        self._pool, self._limits, self._index, self._digests = pool, limits, index, digests
        self._group, self._size = limits.groups[index], limits.block_size
        self._entries: list[Entry] = []
        self._published = 0

    def longest_hit(self, length: int) -> int:
        """The greatest length, up to this one, from which the cache lets a sequence go on."""
        index, oldest = length, self._oldest(length)
        while index > oldest:
            index -= 1
            if self._key(index) not in self._pool.cached:
                length, oldest = index, self._oldest(index)
        return length

    def cost(self, hit: int, end: int) -> int:
        """The most free blocks that it takes to get from a hit to this position."""
        idle = sum(entry.users == 0 for entry in self._found(hit))
        fresh = 1 if self._group.recurrent else -(-end // self._size) - hit
        most = self._group.most_blocks(end, self._size, self._limits.max_num_batched_tokens)
        return min(most, (idle + fresh) * self._group.width)

    def resume(self, row: int, hit: int) -> list[Grant]:
        """Takes the cached entries that it needs to go on from a hit."""
        self._entries = [self._pool.share(entry) for entry in self._found(hit)]
        self._published = hit
        return []

    def release(self) -> None:
        self._drop(len(self._entries))

    @abstractmethod
    def missing(self, end: int) -> int:
        """The blocks that it lacks for a step that ends at this position."""

    @abstractmethod
    def grow(self, row: int, end: int) -> list[Grant]:
        """Takes those blocks."""

    @abstractmethod
    def trim(self, computed: int) -> None:
        """Gives back what no step after the planned ones will read."""

    @abstractmethod
    def _oldest(self, length: int) -> int:
        """The index of the first entry that a sequence of this length still needs."""

    def _key(self, index: int) -> Key:
        return self._index, self._digests[index]

    def _found(self, hit: int) -> list[Entry]:
        return [self._pool.cached[self._key(index)] for index in range(self._oldest(hit), hit)]

    def _drop(self, count: int) -> None:
        self._pool.release(self._entries[:count])
        del self._entries[:count]

    def _grant(self, row: int, first: int, entries: list[Entry]) -> list[Grant]:
        blocks = [block for entry in entries for block in entry.blocks]
        return [Grant(row, self._index, first, blocks)] if blocks else []


class TokenHolding(Holding):
    """For attention: an entry for each block of tokens that the next token can see."""

    _end = 0
    """The index after that of its last entry."""

    def resume(self, row: int, hit: int) -> list[Grant]:
        super().resume(row, hit)
        self._end = hit
        return self._grant(row, self._oldest(hit), self._entries)

    def missing(self, end: int) -> int:
        return (-(-end // self._size) - self._end) * self._group.width

    def grow(self, row: int, end: int) -> list[Grant]:
        first, self._end = self._end, -(-end // self._size)
        fresh = [self._pool.allocate(self._group.width) for _ in range(first, self._end)]
        self._entries += fresh
        return self._grant(row, first, fresh)

    def publish(self, length: int) -> None:
        """Offers the entries up to this length to the prefix cache."""
        for index in range(max(self._published, self._end - len(self._entries)), length):
            self._pool.publish(self._entries[index - self._end], self._key(index))
        self._published = length

    def trim(self, computed: int) -> None:
        needed = self._end - self._group.reach.oldest(computed) // self._size
        self._drop(len(self._entries) - needed)

    def _oldest(self, length: int) -> int:
        return self._group.reach.oldest(length * self._size) // self._size


class StateHolding(Holding):
    """For recurrent layers: the live state, and for one step the checkpoint that it starts from.

    A checkpoint is never copied. The live state is published as it is, and a new one follows it.
    """

    def __init__(self, pool: BlockPool, limits: Limits, index: int, digests: list[bytes]) -> None:
        super().__init__(pool, limits, index, digests)
        self._is_live = False
        self._promises: dict[int, Key] = {}
        """The checkpoints that it is going to leave, by length."""

    def promise(self, hit: int, wishes: list[int]) -> bool:
        """To leave checkpoints at these lengths. False if it had better wait for another's."""
        promises = {}
        for length in wishes:
            if length >= hit + _MIN_GAIN:
                promises[hit := length] = self._key(length - 1)
        if not self._pool.promised.isdisjoint(promises.values()):
            return False
        self._promises = promises
        self._pool.promised.update(promises.values())
        return True

    def stop(self, start: int, end: int, last: int) -> int:
        """Where a chunk should end instead, to leave a checkpoint. The prompt ends at `last`."""
        for length in self._promises:
            if start < length * self._size <= end:
                return length * self._size
        stride = end - end % (_STRIDE * self._size)
        return stride if end < last and 2 * stride > start + end else end

    def checkpoint(self, row: int, length: int) -> list[Grant]:
        """Publishes the state, which stands at this length, if that is due and there is room.

        It comes a step after the state was computed, since a reader could not wait within one.
        """
        if key := self._promises.pop(length, None):
            self._pool.promised.discard(key)
        if length <= self._published or not (key or length % _STRIDE == 0):
            return []
        self._published, key = length, self._key(length - 1)
        if key in self._pool.cached or self._pool.num_free < self._group.width:
            return []
        self._pool.publish(self._entries[0], key)
        return self._move_on(row)

    def missing(self, end: int) -> int:
        return 0 if self._is_live else self._group.width

    def grow(self, row: int, end: int) -> list[Grant]:
        return [] if self._is_live else self._move_on(row)

    def trim(self, computed: int) -> None:
        self._drop(len(self._entries) - 1)

    def release(self) -> None:
        super().release()
        self._pool.promised.difference_update(self._promises.values())
        self._promises, self._is_live = {}, False

    def _move_on(self, row: int) -> list[Grant]:
        self._entries.append(self._pool.allocate(self._group.width))
        self._is_live = True
        return self._grant(row, 0, [self._entries[0], self._entries[-1]])

    def _oldest(self, length: int) -> int:
        return max(0, length - 1)
