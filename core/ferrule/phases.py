"""Names the phases of a step in a profiler's trace. Without a profiler they cost almost nothing."""

import contextlib
from collections.abc import Callable, Iterator

Marker = Callable[[str], contextlib.AbstractContextManager[object]]

_UNMARKED = contextlib.nullcontext()
_marker: Marker | None = None  # a process has one profiler at most


def phase(name: str) -> contextlib.AbstractContextManager[object]:
    return _marker(f"ferrule: {name}") if _marker else _UNMARKED


@contextlib.contextmanager
def marked_by(marker: Marker) -> Iterator[None]:
    global _marker
    _marker = marker
    try:
        yield
    finally:
        _marker = None
