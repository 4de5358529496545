"""`ferrule plugin`: start a hardware plugin, and hold one to the contract."""

import logging
import os
import re
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ferrule import __version__
from ferrule.cli.terminal import printable
from ferrule.discovery import Plugins
from ferrule.errors import FerruleError, describe
from ferrule.hooks import API_VERSION

if TYPE_CHECKING:
    from ferrule.testing import Result

app = typer.Typer(no_args_is_help=True, help="Write and check hardware plugins.")

_TEMPLATE = Path(__file__).parents[1] / "testing" / "template"


@app.command()
def new(name: Annotated[str, typer.Argument(help="The platform's, such as 'acme'.")]) -> None:
    """Write a plugin that already serves models, into the new folder ferrule-NAME."""
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or len(name) > 32:
        raise FerruleError(
            f"{name!r} cannot name a plugin: use up to 32 lower-case letters and digits, starting "
            "with a letter, and join words with '_'"
        )
    if name == "reference":
        raise FerruleError("'reference' is ferrule's own platform: choose another name")
    folder = Path(f"ferrule-{name.replace('_', '-')}")
    words = {"name": name, "Name": name.title().replace("_", ""), "distribution": folder}
    versions = {"version": __version__, "api_version": API_VERSION}
    try:
        folder.mkdir()
        for source in _TEMPLATE.rglob("*.tmpl"):
            place = str(source.relative_to(_TEMPLATE).with_suffix(""))
            path = folder / place.replace("package", f"ferrule_{name}")
            path.parent.mkdir(exist_ok=True)
            path.write_text(Template(source.read_text()).substitute(words | versions))
    except FileExistsError:
        raise FerruleError(f"{folder} exists already: move it, or choose another name") from None
    except OSError as error:
        raise FerruleError(f"cannot write {folder}: {describe(error)}") from None
    print(
        f"Wrote {folder}. Next:\n  pip install --editable ./{folder}\n  ferrule plugin check {name}"
    )


@app.command()
def check(
    name: Annotated[str | None, typer.Argument(help="The platform; by default, the best.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Run this part of the suite, such as 'attention'.")
    ] = None,
    timing: Annotated[bool, typer.Option(help="Measure speed-ups.")] = True,
    model: Annotated[
        str | None, typer.Option(help="Follow a prompt through this model instead.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="For --model.")] = None,
    quantization: Annotated[str | None, typer.Option(help="For --model.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Compare a platform's kernels with their references."""
    if only and model:
        raise FerruleError("--model runs in place of the suite: leave out --only")
    if dtype and not model:
        raise FerruleError("the suite tries each of the platform's dtypes: leave out --dtype")
    if quantization and not model:
        raise FerruleError("the suite tries every format: leave out --quantization")
    platform = Plugins(name).start(rank=int(os.environ.get("LOCAL_RANK", 0)))  # as torchrun sets it
    from ferrule import testing

    logging.getLogger("ferrule.worker").setLevel(logging.WARNING)  # each tiny model would report

    if model:
        report = testing.check_model(platform, model, dtype=dtype, quantization=quantization)
    else:
        report = testing.check(platform, only=only or testing.PARTS, timed=timing)
    if as_json:
        print(msgspec.json.encode({"platform": platform.name, **vars(report)}).decode())
    else:
        _show(platform.name, report.results)
    if report.failure:
        raise FerruleError(f"the first to fail is {report.failure}")


def _show(platform: str, results: list["Result"]) -> None:
    figures = (
        Column(title, justify="right") for title in ("cases", "error", "allowed", "speed-up")
    )
    kernel = Column("kernel", overflow="fold")
    table, notes = Table("operation", kernel, *figures, "result", box=None, pad_edge=False), []
    for result in results:
        name = result.kernel.rpartition(".")[2]
        name = "reference" if result.kernel.startswith("ferrule.backend.") else name
        errors = ("" if x is None else f"{x:.1e}" for x in (result.error, result.tolerance))
        speedup = f"{result.speedup:.2f}x" if result.speedup else ""
        cells = result.operation, name, str(result.cases), *errors, speedup, result.status
        table.add_row(*(Text(printable(cell)) for cell in cells))
        if result.note:
            notes.append(f"{result.operation}, {name}: {result.note}")
    Console().print(table)
    statuses = [result.status for result in results]
    counts = (f"{statuses.count(each)} {each}" for each in ("passed", "failed", "unchecked"))
    print(printable("\n".join(["", *notes, f"{platform}: {', '.join(counts)}"])))
