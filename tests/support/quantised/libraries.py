"""Imports from the libraries of ci/formats.txt, which are kept off `sys.path`."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

FOLDER = Path(sys.prefix) / "formats"


def bare_package(name):
    """Makes a package's modules importable, without running its `__init__`."""
    if name not in sys.modules:
        spec = PathFinder.find_spec(name, [str(FOLDER.joinpath(*name.split(".")[:-1]))])
        assert spec, f"{FOLDER} lacks {name}: `make test` installs it"
        sys.modules[name] = module_from_spec(spec)
    return sys.modules[name]
