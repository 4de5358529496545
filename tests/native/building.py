"""Builds packages as their users do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
NO_DEVICES = dict.fromkeys(
    ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"], "-1"
)


def run(*command, cwd, **variables):
    """With no device in sight, and with this environment's ninja if the machine has none."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    inherited["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
    environment = inherited | NO_DEVICES | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_of_source(folder):
    """A build leaves files in its source tree."""
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "*venv*")
    return shutil.copytree(ROOT, folder / "source", ignore=litter)


def wheel_of(project, **variables):
    """`build` makes the sdist, and the wheel from that."""
    run(sys.executable, "-m", "build", "--no-isolation", cwd=project, **variables)
    (wheel,) = project.glob("dist/*.whl")
    return wheel
