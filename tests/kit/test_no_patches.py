"""A plugin is kernels and a device: it patches nothing, and holds no part of an engine."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROTECTED = re.compile(r"(ferrule|torch|torch_npu|transformers|sys\.modules)\b")
SETTINGS = re.compile(r"torch\w*\.(backends|\w+\.config)\.")  # which are there to be assigned
ENGINE_PART = re.compile(r"(runner|scheduler|worker|engine|decoder|model|causallm)s?$", re.I)


def offences(source):
    tree = ast.parse(source)
    origins = _origins(tree)
    for node in ast.walk(tree):
        if _patches(node, origins):
            yield f"patches {ast.unparse(node)}"
        if isinstance(node, ast.ClassDef):
            bases = [_path(base, origins) for base in node.bases]
            is_model = any(base.startswith(("torch.nn.", "transformers.")) for base in bases)
            if is_model or ENGINE_PART.search(node.name):
                yield f"holds {node.name}"


def _origins(tree):
    """The dotted path behind each name that is imported, or is an alias of one."""
    origins = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                origins[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            origins |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name)], value) if path := _path(value, origins):
                origins.setdefault(name, path)
    return origins


def _path(node, origins):
    """Empty unless the expression names something that was imported."""
    match node:
        case ast.Name(name):
            return origins.get(name, "")
        case ast.Attribute(owner, name) if path := _path(owner, origins):
            return f"{path}.{name}"
        case ast.Subscript(owner) | ast.Call(ast.Name("getattr" | "vars"), [owner, *_]):
            return _path(owner, origins)
        case ast.Call(function, [ast.Constant(str(name))]):
            return name if _path(function, origins) == "importlib.import_module" else ""
    return ""


def _patches(node, origins):
    match node:
        case (
            ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del())
        ):
            path = _path(node, origins)
        case ast.Call(ast.Name("setattr" | "delattr"), [owner, *_]):
            path = _path(owner, origins)
        case ast.Call(ast.Attribute(owner, "update" | "setdefault")):
            path = _path(owner, origins)
        case ast.Call(function):
            return _path(function, origins).startswith("unittest.mock")
        case _:
            return False
    return PROTECTED.match(path) and not SETTINGS.match(path)


def test_no_plugin_patches_anything_or_holds_part_of_an_engine():
    paths = sorted(ROOT.glob("plugins/*/ferrule_*/**/*.py"))
    assert len({path.relative_to(ROOT).parts[1] for path in paths}) >= 2
    assert [path for path in paths if ENGINE_PART.search(path.stem)] == []
    assert [f"{path}: {offence}" for path in paths for offence in offences(path.read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch.cuda.synchronize = print",
        "import torch.nn.functional as F\ndef late():\n    F.silu, x = print, 1",
        "from ferrule.backend import Linear\nLinear.matmul = print",
        "from ferrule.backend import Platform\nPlatform.kernels += (int,)",
        "from ferrule import backend\nsetattr(backend.Norm, '__call__', print)",
        "import torch\ntensor = torch.Tensor\ndel tensor.cuda",
        "import transformers\nvars(transformers)['AutoConfig'] = None",
        "import transformers\ntransformers.__dict__.update(AutoConfig=None)",
        "from importlib import import_module\nimport_module('torch').compile = None",
        "import sys\nsys.modules['triton'] = None",
        "from unittest import mock\nmock.patch('torch.empty').start()",
        "class AcmeModelRunner: ...",
        "class AcmeScheduler: ...",
        "from torch import nn\nclass Llama(nn.Module): ...",
    ],
)
def test_an_offence_is_caught(source):
    assert len(list(offences(source))) == 1


@pytest.mark.parametrize(
    "source",
    [
        "from ferrule.backend import Platform\np = Platform('a', 'cpu')\np.max_num_seqs = 8",
        "import torch\nx = torch.zeros(2)\nx[0] = 1",
        "import torch\ntorch.backends.cuda.matmul.allow_tf32 = False",
        "import torch\ntorch.npu.config.allow_internal_format = True",
    ],
)
def test_a_plugins_own_objects_and_torchs_settings_may_be_set(source):
    assert list(offences(source)) == []
