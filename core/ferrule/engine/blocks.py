"""The pool of KV blocks, which is also the prefix cache."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable

from ferrule.protocol import Ints, Request


class BlockKeys:
    """The keys of one sequence's full blocks. Each covers all that shaped the block's contents."""

    def __init__(self, request: Request, block_size: int) -> None:
        salt = request.cache_salt
        tagged = b"" if salt is None else b"salt:" + salt.encode(errors="surrogatepass")
        self._root = hashlib.sha256(tagged).digest()
        self._block_size = block_size
        self._keys: list[bytes] = []

    def of(self, token_ids: Ints, first: int, end: int) -> list[bytes]:
        """For the blocks from `first` up to `end`."""
        keys, size = self._keys, self._block_size
        for index in range(len(keys), end):
            tokens = token_ids[index * size : (index + 1) * size].tobytes()
            keys.append(hashlib.sha256((keys[-1] if keys else self._root) + tokens).digest())
        return keys[first:end]


class BlockPool:
    """A block is in use, idle (cached, and free to evict), or blank."""

    def __init__(self, num_blocks: int) -> None:
        self._users = [0] * num_blocks
        # A stack, so that memory that has been touched is reused before any that has not.
        self._blank = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks for as many of the leading keys as there are any."""
        blocks = []
        for key in keys:
            if key not in self._block_of:
                break
            blocks.append(self._block_of[key])
        return blocks

    def num_idle(self, blocks: Iterable[int]) -> int:
        """How many free blocks sharing these would use up."""
        return sum(block in self._idle for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] += 1

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._users[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full block to later requests. The step that fills it must be planned."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def release(self, blocks: list[int]) -> None:
        """The end of a sequence is evicted before its beginning, which more requests share."""
        for block in reversed(blocks):
            assert self._users[block] > 0, f"block {block} was released twice"
            self._users[block] -= 1
            if self._users[block] == 0:
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def forget(self) -> None:
        """Empties the prefix cache."""
        self._blank += self._idle
        self._idle.clear()
        self._block_of.clear()
        self._key_of.clear()
