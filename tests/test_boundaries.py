"""The core names no vendor, plugins use only the contract, and no layer imports upwards."""

import ast
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
VENDORS = {
    *("cuda", "cudnn", "cublas", "nccl", "nvidia", "nvml", "pynvml", "triton"),
    *("amd", "hip", "rccl", "rocm", "ascend", "cann", "hccl", "npu"),
    *("hpu", "mps", "tpu", "xla", "xpu"),
}
CONTRACT = {"ferrule.hooks", "ferrule.backend"}


def vendor_mentions(root):
    """In code, strings and comments alike."""
    for path in sorted((root / "core").rglob("*.py")):
        source = path.read_text()
        tree, exempt = ast.parse(source), set()
        for node in ast.walk(tree):
            if path.name == "discovery.py" and _assigns(node, "SUGGESTIONS"):
                exempt.update(range(node.lineno, node.end_lineno + 1))
            if _tests_a_device_type(node):
                yield f"{path.name}: {ast.unparse(node)}"
        for number, line in enumerate(source.splitlines(), 1):
            words = {word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", line)}
            if (words & VENDORS or "rocm" in line.lower()) and number not in exempt:
                yield f"{path.name}: {line.strip()}"


def _assigns(node, name):
    return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name


def _tests_a_device_type(node):
    if isinstance(node, ast.Attribute):
        return re.search(r"(device\.type|\.is_cpu)$", ast.unparse(node))
    if isinstance(node, ast.Compare):
        return re.search(r"'cpu'|platform\.name", ast.unparse(node))
    return False


def private_imports(root):
    """Of the core, by plugins. A name is private unless the contract's `__all__` has it."""
    for path in sorted((root / "plugins").glob("*/ferrule_*/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            for name in _imported_by(node):
                if name.split(".")[0] == "ferrule" and not _in_contract(name):
                    yield f"{path.name}: {name}"


def _imported_by(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Call) and re.search(
        "(import_module|__import__)$", ast.unparse(node.func)
    ):
        return [str(argument.value) for argument in node.args if isinstance(argument, ast.Constant)]
    return []


def _in_contract(name):
    module, _, member = name.rpartition(".")
    return name in CONTRACT or (module in CONTRACT and member in import_module(module).__all__)


def lint_imports(root):
    packages = [root / "core", *root.glob("plugins/*")]
    return subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"],
        cwd=root,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages)), "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )


@pytest.fixture
def plant(tmp_path):
    """Adds a line to a file in a copy of the source, and returns the copy's root."""

    def plant(file, line):
        for name in "core", "plugins":
            ignored = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
            shutil.copytree(ROOT / name, tmp_path / name, ignore=ignored)
        shutil.copy(ROOT / "pyproject.toml", tmp_path)
        with (tmp_path / file).open("a") as source:
            source.write(f"{line}\n")
        return tmp_path

    return plant


def test_the_core_names_no_vendor():
    assert list(vendor_mentions(ROOT)) == []


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("llm.py", "torch.cuda.synchronize()"),
        ("llm.py", "import triton.language as tl"),
        ("llm.py", "import torch_npu"),
        ("llm.py", "class CudaGraph: ..."),
        ("llm.py", "fast = x.is_cuda  # or on ROCm"),
        ("llm.py", "kind = platform.device.type"),
        ("llm.py", "slow = str(device) == 'cpu'"),
        ("llm.py", "plain = platform.name != 'reference'"),
        ("llm.py", "SUGGESTIONS = {'a': 'cuda'}"),
        ("discovery.py", "PREFERRED = 'cuda'"),
    ],
)
def test_a_vendor_in_the_core_is_caught(plant, file, line):
    (mention,) = vendor_mentions(plant(f"core/ferrule/{file}", line))
    assert mention.startswith(file)


def test_plugins_import_only_the_contract():
    assert list(private_imports(ROOT)) == []


@pytest.mark.parametrize(
    "line",
    [
        "import ferrule",
        "import ferrule.worker.runner",
        "from ferrule import LLM",
        "from ferrule.backend import linear",
        "from ferrule.backend.linear import Linear",
        "def late():\n    from ferrule.errors import FerruleError",
        "importlib.import_module('ferrule.config')",
    ],
)
def test_a_private_import_in_a_plugin_is_caught(plant, line):
    (found,) = private_imports(plant("plugins/gpu/ferrule_gpu/kernels/__init__.py", line))
    assert found.startswith("__init__.py: ferrule")


def test_no_layer_imports_upwards():
    result = lint_imports(ROOT)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("backend/norm.py", "import ferrule.worker.batch", "backend.norm -> ferrule.worker.batch"),
        ("engine/blocks.py", "import torch", "engine.blocks -> torch"),
        ("stray.py", "", "ferrule.stray"),
    ],
)
def test_an_import_against_the_layers_is_caught(plant, file, line, message):
    result = lint_imports(plant(f"core/ferrule/{file}", line))
    assert result.returncode == 1
    assert message in result.stdout
