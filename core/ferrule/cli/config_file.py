"""`--config FILE`: a YAML file of flags, under those of the command line."""

import difflib
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ferrule.errors import FerruleError, describe

_MAX_BYTES = 2**20
_NULL = "tag:yaml.org,2002:null"


def _use_as_defaults(ctx: typer.Context, path: Path | None) -> None:
    if path is None:
        return
    flags = {each.name: each for each in ctx.command.params if each.name and each.name != "config"}
    defaults: dict[str, Any] = {}
    for line, key, value in _entries(path):
        name, place = key.lstrip("-").replace("-", "_"), f"{path}, line {line}"
        if name not in flags and name.removeprefix("no_") in flags and isinstance(value, str):
            name, value = (
                name.removeprefix("no_"),
                str(value.lower() in ("false", "no", "off", "0")),
            )
        if name not in flags:
            close = difflib.get_close_matches(name, flags, 1, 0.75)
            remedy = f"did you mean {close[0]!r}?" if close else "leave it out"
            raise FerruleError(f"{place}: ferrule has no option {key!r}: {remedy}")
        if name in defaults:
            raise FerruleError(f"{place}: {key} is set twice: keep one")
        if isinstance(value, list) and not flags[name].multiple:
            raise FerruleError(f"{place}: {key} takes one value, not a list")
        defaults[name] = [value] if flags[name].multiple and isinstance(value, str) else value
    ctx.default_map = {name: value for name, value in defaults.items() if value is not None}


ConfigFile = Annotated[
    Path | None,
    typer.Option(is_eager=True, callback=_use_as_defaults, help="A YAML file of these flags."),
]


def _entries(path: Path) -> list[tuple[int, str, str | list[str] | None]]:
    """Values stay text, as on the command line: YAML would read the key 0123 as the number 83."""
    import yaml

    def text(node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return json.dumps(loader.construct_document(node))
        if isinstance(node, yaml.SequenceNode):
            return [str(item.value) for item in node.value]
        return None if node.tag == _NULL else node.value

    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise FerruleError(f"it is larger than {_MAX_BYTES} bytes")
        loader = yaml.SafeLoader(content)
        if (root := loader.get_single_node()) is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise FerruleError("it must have lines such as 'port: 8000'")
        return [(key.start_mark.line + 1, str(key.value), text(value)) for key, value in root.value]
    except (OSError, RecursionError, TypeError, ValueError, yaml.YAMLError) as error:
        raise FerruleError(f"cannot read the config file {path}: {describe(error)}") from None
