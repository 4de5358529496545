"""Prints the folders of the plugins that find a device on this machine, in installation order."""

import importlib
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

FOLDERS = [path.parent for path in sorted(Path("plugins").glob("*/pyproject.toml"))]
PROJECTS = {f: tomllib.loads((f / "pyproject.toml").read_text())["project"] for f in FOLDERS}


def finds_a_device(folder: Path) -> bool:
    """A probe needs only the core, so it can run before its plugin is installed."""
    sys.path.insert(0, str(folder))
    modules = PROJECTS[folder].get("entry-points", {}).get("ferrule", {}).values()
    probes = (getattr(importlib.import_module(name), "ferrule_probe", None) for name in modules)
    return any(probe().devices for probe in probes if probe)


def with_dependencies(folder: Path) -> Iterator[Path]:
    names = {re.split(r"[^\w.-]", line)[0] for line in PROJECTS[folder].get("dependencies", ())}
    for other in FOLDERS:
        if PROJECTS[other]["name"] in names:
            yield from with_dependencies(other)
    yield folder


if __name__ == "__main__":
    needed = (each for top in FOLDERS if finds_a_device(top) for each in with_dependencies(top))
    print(*dict.fromkeys(needed))
