"""Flags, made from the fields of `EngineConfig` and the like, and an `LLM` made from the flags."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec
import typer
from msgspec import inspect as types

from ferrule.checks import Record
from ferrule.config import ABSENT, IGNORED, EngineConfig

if TYPE_CHECKING:
    from ferrule.llm import LLM

Command = Callable[..., None]

MODEL_HELP = "A folder or a Hugging Face repository."

_NAMES = {*EngineConfig.__struct_fields__, *IGNORED, *ABSENT}
_SHORT = {
    "data_parallel_size": ["-dp"],
    "optimization_level": ["-O"],
    "pipeline_parallel_size": ["-pp"],
    "tensor_parallel_size": ["-tp"],
}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class _Syntax(NamedTuple):
    type: Any
    metavar: str | None = None
    parse: Callable[[Any], object] = lambda value: value
    """What it cannot parse stays text, for `EngineConfig` to refuse by name."""


class _Flag(NamedTuple):
    name: str
    syntax: _Syntax
    help: str | None = None

    def parameter(self) -> inspect.Parameter:
        kind, metavar, _ = self.syntax
        spelling = self.name.replace("_", "-")
        option = typer.Option(
            f"--{spelling}/--no-{spelling}" if kind is bool else f"--{spelling}",
            *_SHORT.get(self.name, ()),
            metavar=metavar,
            help=self.help,
            hidden=self.help is None,
        )
        annotation: Any = Annotated[kind | None, option]
        return inspect.Parameter(
            self.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )


def engine_flags(
    *records: type[msgspec.Struct], **defaults: object
) -> Callable[[Command], Command]:
    """Adds the flags of the engine and of `records` to a command.

    Its `**options` are those that were given, over `defaults`.
    """
    records += (EngineConfig,)
    flags = [flag for record in records for flag in _flags(record, defaults)]
    flags += _vllm_flags()

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            options = defaults.copy()
            for flag in flags:
                if (value := values.pop(flag.name)) is not None:
                    options[flag.name] = flag.syntax.parse(value)
            command(**values, **options)

        *own, _options = inspect.signature(command).parameters.values()
        parameters = own + [flag.parameter() for flag in flags]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


@contextlib.contextmanager
def engine_errors() -> Iterator[None]:
    """Lets the engine refuse an unknown flag, unless it looks like one of the command's own."""
    try:
        yield
    except Exception as error:
        match error:  # by its shape, since typer does not export the class
            case Exception(option_name=str(flag), possibilities=close):  # type: ignore[misc]
                looks_own = close and _name(close[0]).removeprefix("no_") not in _NAMES
                if not looks_own and _name(flag) not in _NAMES:
                    EngineConfig.from_options(**{_name(flag): None})
        raise


def load(config: EngineConfig) -> "LLM":
    """Takes checked settings, so that a bad flag is refused before torch's slow import."""
    from ferrule.llm import LLM

    return LLM(**msgspec.structs.asdict(config))


def take(record: type[Record], options: dict[str, Any]) -> Record:
    """Makes a record of the options that are its fields, and removes them."""
    return record(
        **{name: options.pop(name) for name in record.__struct_fields__ if name in options}
    )


def _flags(record: type[msgspec.Struct], defaults: dict[str, object]) -> Iterator[_Flag]:
    config = types.type_info(record)
    assert isinstance(config, types.StructType)
    for field in config.fields:
        if not field.required:  # each command takes the model in its own way
            assert isinstance(field.type, types.Metadata) and field.type.extra_json_schema
            text = field.type.extra_json_schema["description"]
            if (default := defaults.get(field.name, field.default)) not in (None, ""):
                text += f"  [default: {default}]"
            yield _Flag(field.name, _syntax(field.type.type), text)


def _vllm_flags() -> Iterator[_Flag]:
    for name in sorted(IGNORED | ABSENT.keys()):
        is_switch = name.startswith(("enable_", "disable_", "use_"))
        yield _Flag(name, _Syntax(bool) if is_switch else _Syntax(str, parse=_any))


def _syntax(kind: types.Type) -> _Syntax:
    match kind:
        case types.UnionType():  # of an optional value, which vLLM lets be spelled None
            inner = _syntax(kind.types[0])
            return inner._replace(parse=lambda text: None if text == "None" else inner.parse(text))
        case types.BoolType():
            return _Syntax(bool)
        case types.IntType():
            return _Syntax(str, "<int>", _number)
        case types.FloatType():
            return _Syntax(str, "<float>", _number)
        case types.DictType():
            return _Syntax(str, "<json>", _json)
        case types.ListType():
            return _Syntax(list[str], parse=_items)
        case types.LiteralType():
            return _Syntax(str, f"<{'|'.join(map(str, kind.values))}>")
    return _Syntax(str)


def _name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _number(text: str) -> object:
    """As vLLM reads them, 32k is 32,000 and 32K is 32,768."""
    if scaled := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text):
        return round(float(scaled[1]) * _UNITS[scaled[2]])
    for kind in int, float:
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def _any(text: str) -> object:
    return None if text == "None" else _json(text)


def _items(given: list[str]) -> object:
    """vLLM writes some lists as JSON."""
    return _json(given[0]) if len(given) == 1 and given[0].startswith('["') else given


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text
