"""The contract's signatures as text. `python -m tests.kit.contract` saves them for API_VERSION."""

import argparse
import ast
from pathlib import Path

from ferrule.hooks import API_VERSION

CORE = Path(__file__).parents[2] / "core" / "ferrule"
SNAPSHOTS = Path(__file__).with_name("snapshots")
_Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def snapshot(version=API_VERSION, folder=SNAPSHOTS):
    return folder / "{}.{}.txt".format(*version)


def signatures(core=CORE):
    """Read from the source, so that no release of Python or torch can change them."""
    paths = [core / "hooks.py", *sorted(core.glob("backend/**/*.py"))]
    return "".join(f"{line}\n" for p in paths for line in _lines(ast.parse(p.read_text()).body))


def _lines(nodes):
    for node in nodes:
        if isinstance(node, _Definition) and _is_public(node.name):
            yield from (f"@{ast.unparse(decorator)}" for decorator in node.decorator_list)
            yield from _class(node) if isinstance(node, ast.ClassDef) else _function(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if name == "__all__":
                yield from (f"export {each}" for each in ast.literal_eval(node.value))
            elif _is_public(name) and name != "API_VERSION":
                yield ast.unparse(node)


def _class(node):
    yield f"class {node.name}({', '.join(map(ast.unparse, node.bases))})"
    yield from (f"    {line}" for line in _lines(node.body))


def _function(node):
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    keyword = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    yield f"{keyword} {node.name}({ast.unparse(node.args)}){returns}"
    for each in ast.walk(node) if node.name == "__init__" else ():
        stored = isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
        if stored and _is_public(each.attr):
            yield f"    {ast.unparse(each)}"


def _is_public(name):
    return not name.startswith("_") or name.endswith("__")


def save(path, text, unreleased=False):
    if path.exists() and path.read_text() != text and not unreleased:
        raise SystemExit(f"the contract is no longer {path.stem}: move API_VERSION first")
    path.write_text(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unreleased", action="store_true", help="rewrite this version's snapshot")
    save(snapshot(), signatures(), parser.parse_args().unreleased)
