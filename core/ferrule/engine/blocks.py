"""The pool of cache blocks, which is also the prefix cache."""

from collections import OrderedDict
from dataclasses import dataclass

Key = tuple[int, bytes]
"""A cache group, and a digest of all that shaped an entry of it."""


@dataclass(eq=False, slots=True)
class Entry:
    """Blocks that are taken, shared and evicted together."""

    blocks: list[int]
    users: int = 1
    key: Key | None = None


class BlockPool:
    """A block is in use, idle (cached, and free to evict), or blank."""

    def __init__(self, num_blocks: int) -> None:
        self.num_free = num_blocks
        """Blank or idle."""
        self.cached: dict[Key, Entry] = {}
        self.promised: set[Key] = set()
        """The checkpoints of recurrent state that running requests are about to publish."""
        # A stack, so that memory that has been touched is reused before any that has not.
        self._blank = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[Entry, None] = OrderedDict()  # least recently used first

    def allocate(self, width: int) -> Entry:
        while len(self._blank) < width:
            self._evict(next(iter(self._idle)))
        self.num_free -= width
        return Entry([self._blank.pop() for _ in range(width)])

    def share(self, entry: Entry) -> Entry:
        if entry.users == 0:
            del self._idle[entry]
            self.num_free -= len(entry.blocks)
        entry.users += 1
        return entry

    def publish(self, entry: Entry, key: Key) -> None:
        """Offers an entry to later requests. The step that completes it must be planned."""
        if key not in self.cached:
            self.cached[key], entry.key = entry, key

    def release(self, entries: list[Entry]) -> None:
        """The end of a sequence is evicted before its beginning, which more requests share."""
        for entry in reversed(entries):
            assert entry.users > 0, f"blocks {entry.blocks} were released twice"
            entry.users -= 1
            if entry.users == 0:
                self.num_free += len(entry.blocks)
                if entry.key:
                    self._idle[entry] = None
                else:
                    self._blank += entry.blocks

    def forget(self) -> None:
        """Empties the prefix cache."""
        for entry in list(self._idle):
            self._evict(entry)
        for entry in self.cached.values():
            entry.key = None
        self.cached.clear()

    def _evict(self, entry: Entry) -> None:
        assert entry.key
        del self._idle[entry], self.cached[entry.key]
        self._blank += entry.blocks
