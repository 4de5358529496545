"""`--config FILE`: a YAML file of flags, under those of the command line."""

import difflib
import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from ferrule.errors import FerruleError, describe

_MAX_BYTES = 2**20
_TRUTH = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)
_EXPONENT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$")
_NULL = "tag:yaml.org,2002:null"


def _use_as_defaults(ctx: typer.Context, path: Path | None) -> None:
    if path is None:
        return
    flags = {each.name: each for each in ctx.command.params if each.name and each.name != "config"}
    switches = {name: name for name, each in flags.items() if getattr(each, "is_flag", False)}
    defaults: dict[str, Any] = {}
    for line, key, value in _entries(path):
        name, place = key.lstrip("-").replace("-", "_"), f"{path}, line {line}"
        if switch := switches.get(name) or switches.get(name.removeprefix("no_")):
            if value is not None:
                if (truth := _TRUTH.get(str(value).lower())) is None:
                    raise FerruleError(f"{place}: {key} must be true or false, not {value!r}")
                value = truth if name == switch else not truth
            name = switch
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


def _entries(path: Path) -> list[tuple[int, str, Any]]:
    """Values stay text, as on the command line: YAML would read the key 0123 as the number 83."""
    import yaml

    class Loader(yaml.SafeLoader):
        """Reads 1e-5 as JSON does."""

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, None)

    def text(node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return json.dumps(loader.construct_document(node))
        if isinstance(node, yaml.SequenceNode):
            return [
                text(x) if isinstance(x, yaml.MappingNode) else str(x.value) for x in node.value
            ]
        return None if node.tag == _NULL else node.value

    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise FerruleError(f"it is larger than {_MAX_BYTES} bytes")
        loader = Loader(content)
        if (root := loader.get_single_node()) is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise FerruleError("it must have lines such as 'port: 8000'")
        return [(key.start_mark.line + 1, str(key.value), text(value)) for key, value in root.value]
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a key
        marked = (error.context_mark, error.context), (error.problem_mark, error.problem)
        cause = ", ".join(f"{what} at line {mark.line + 1}" for mark, what in marked if mark)
        raise FerruleError(f"cannot read the config file {path}: {cause}") from None
    except (OSError, RecursionError, TypeError, ValueError, yaml.YAMLError) as error:
        raise FerruleError(f"cannot read the config file {path}: {describe(error)}") from None
