"""All that one sequence holds of the pool, in every cache group."""

import hashlib
from collections.abc import Sequence

from ferrule.engine.blocks import BlockPool
from ferrule.engine.holdings import Holding, StateHolding, TokenHolding
from ferrule.protocol import Grant, Ints, Limits, Request


class Lease:
    def __init__(self, pool: BlockPool, limits: Limits, request: Request, caching: bool) -> None:
        self._size, self._caching = limits.block_size, caching
        self._root = ascii(
            (request.cache_salt, request.adapter and request.adapter.digest)
        ).encode()
        self._digests: list[bytes] = []
        """Of each full block of tokens: all that shaped its contents."""
        self._holdings = [
            (StateHolding if group.recurrent else TokenHolding)(pool, limits, i, self._digests)
            for i, group in enumerate(limits.groups)
        ]
        self._tokens = [each for each in self._holdings if isinstance(each, TokenHolding)]
        self._state = next((h for h in self._holdings if isinstance(h, StateHolding)), None)

    def begin(
        self, row: int, reusable: Ints, end: int, room: int
    ) -> tuple[int, list[Grant]] | None:
        """Takes the longest cached prefix of these tokens, and returns how many that is.

        None if `room` blocks would not see it to `end`, or if waiting will give a longer hit.
        """
        length = self._digest(reusable)
        hit = _longest_hit(self._holdings, length)
        if sum(holding.cost(hit, end) for holding in self._holdings) > room:
            return None
        if self._state:
            # Where attention alone hits further, requests part. And this prompt may come again.
            wishes = [_longest_hit(self._tokens, length), length]
            if not self._state.promise(hit, wishes):
                return None
        return hit * self._size, [g for holding in self._holdings for g in holding.resume(row, hit)]

    def stop(self, start: int, end: int, last: int) -> int:
        """Where a chunk of a prompt that ends at `last` stops, which is no later than `end`."""
        return self._state.stop(start, end, last) if self._state and self._caching else end

    def missing(self, end: int) -> int:
        return sum(holding.missing(end) for holding in self._holdings)

    def grow(self, row: int, end: int) -> list[Grant]:
        return [grant for holding in self._holdings for grant in holding.grow(row, end)]

    def publish(self, token_ids: Ints) -> None:
        """Enters the blocks that these tokens fill in the prefix cache."""
        length = self._digest(token_ids)
        for holding in self._tokens:
            holding.publish(length)

    def checkpoint(self, row: int, token_ids: Ints) -> list[Grant]:
        """May keep the recurrent state, which earlier steps have brought past these tokens."""
        if self._state is None or len(token_ids) % self._size:
            return []
        return self._state.checkpoint(row, self._digest(token_ids))

    def trim(self, computed: int) -> None:
        for holding in self._holdings:
            holding.trim(computed)

    def release(self) -> None:
        for holding in self._holdings:
            holding.release()

    def _digest(self, token_ids: Ints) -> int:
        """Returns the number of blocks among these tokens that the prefix cache may hold."""
        digests, size = self._digests, self._size
        length = len(token_ids) // size if self._caching else 0
        for index in range(len(digests), length):
            before = digests[-1] if digests else hashlib.sha256(self._root).digest()
            tokens = token_ids[index * size : (index + 1) * size].tobytes()
            digests.append(hashlib.sha256(before + tokens).digest())
        return length


def _longest_hit(holdings: Sequence[Holding], length: int) -> int:
    """One group's hit can rule out another's, so this goes on until all agree."""
    agreed = 0
    while agreed < len(holdings):
        for holding in holdings:
            hit = holding.longest_hit(length)
            length, agreed = hit, 1 if hit < length else agreed + 1
    return length
