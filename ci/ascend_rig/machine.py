"""A folder that looks like a host with one NPU and CANN, and the environment that leads to it."""

import hashlib
import os
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

from . import stubs

CHIPS = {"A2": "Ascend910B1", "A3": "Ascend910_9391", "310P": "Ascend310P3"}
HERE = Path(__file__).parent


def environment(chip: str) -> dict[str, str]:
    """Every Python that starts with these variables, or descends from one, has the device."""
    root = _built()
    paths = {"PYTHONPATH": [root / "python", HERE.parent], "LD_LIBRARY_PATH": [root / "lib"]}
    return {
        **os.environ,
        **{
            name: os.pathsep.join(map(str, filter(None, [*first, os.environ.get(name)])))
            for name, first in paths.items()
        },
        "ASCEND_RIG_ROOT": str(root),
        "ASCEND_RIG_SOC": CHIPS[chip],
        "ASCEND_HOME_PATH": str(root / "cann"),
        "ASCEND_OPP_PATH": str(root / "cann/opp"),
        "TASK_QUEUE_ENABLE": "0",  # launch on the calling thread
        "ACL_OP_INIT_MODE": "1",  # do not start the operator compiler
    }


def _built() -> Path:
    """Builds it once for each wheel and each state of the sources."""
    sources = [(HERE / name).read_text() for name in ("machine.py", "stubs.py", "runtime.cpp")]
    key = hashlib.sha256("".join([metadata.version("torch_npu"), *sources]).encode())
    root = HERE.parents[1] / "build/ascend_rig" / key.hexdigest()[:16]
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=root.parent))
        _build(draft)
        try:
            draft.rename(root)
        except OSError:  # another process was first
            shutil.rmtree(draft)
    return root


def _build(root: Path) -> None:
    for folder in "dev", "lib", "python", "cann/opp", "cann/runtime", "cann/compiler":
        (root / folder).mkdir(parents=True)
    (root / "dev/davinci0").touch()
    (root / "python/sitecustomize.py").write_text("import ascend_rig.boot\n")
    stubs.build(root / "lib")
