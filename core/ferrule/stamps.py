"""Telling that files have changed, without reading them."""

from pathlib import Path


def stamp_of(*paths: Path) -> str | None:
    """None if one of them is missing."""
    try:
        stats = [path.stat() for path in paths]
    except (OSError, ValueError):
        return None
    return str([(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats])
