"""`ferrule doctor`: what is installed, which platform wins, and which kernels serve a model."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from importlib import metadata
from platform import python_version
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ferrule import __version__
from ferrule.cli.flags import engine_flags
from ferrule.cli.terminal import printable
from ferrule.config import EngineConfig
from ferrule.discovery import Plugin, Plugins
from ferrule.errors import FerruleError, describe
from ferrule.hooks import API_VERSION

if TYPE_CHECKING:
    from ferrule.backend import Platform
    from ferrule.worker.worker import Worker

Facts = dict[str, Any]


@dataclasses.dataclass
class Report:
    """What `--json` prints. docs/cli.md describes it."""

    versions: dict[str, str]
    missing: list[str]
    plugins: list[Facts] = dataclasses.field(default_factory=list)
    platform: Facts | None = None
    model: Facts | None = None
    error: str | None = None


@engine_flags()
def doctor(
    model: Annotated[str | None, typer.Option(help="Show its kernels. Loads no weights.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    **options: Any,
) -> None:
    """Show which platform and kernels are chosen, and why."""
    config = EngineConfig.from_options(model=model or "none", **options)
    report = _examine(config, with_model=bool(model))
    if as_json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    else:
        Console().print(*_tables(report))
    if report.error:
        raise FerruleError(report.error)


def _examine(config: EngineConfig, with_model: bool) -> Report:
    """Goes as far as it can, whatever a plugin raises."""
    plugins, winner = Plugins(config.platform), None
    report = Report(_versions(), plugins.missing())
    try:
        winner = plugins.choose()
        platform = Plugins(winner.name).start()  # by name, it logs nothing that is in the report
        report.platform = _platform(platform)
        if with_model:
            report.model = _model(config, platform)
    except Exception as error:
        report.error = str(error) if isinstance(error, FerruleError) else describe(error)
    report.plugins = [_plugin(p, p is winner, plugins.verdict(p, winner)) for p in plugins.found]
    return report


def _versions() -> dict[str, str]:
    versions = {"ferrule": __version__, "plugin_api": "{}.{}".format(*API_VERSION)}
    versions["python"] = python_version()
    for name in "torch", "transformers":
        installed = (package.version for package in metadata.distributions(name=name))
        versions[name] = next(installed, "not installed")
    return versions


def _plugin(plugin: Plugin, chosen: bool, verdict: str) -> Facts:
    return {
        "name": plugin.name,
        "package": plugin.package,
        "priority": plugin.probe.priority if plugin.probe else None,
        "devices": list(plugin.probe.devices) if plugin.probe else [],
        "chosen": chosen,
        "verdict": verdict,
    }


def _platform(platform: "Platform") -> Facts:
    free, total = platform.memory()
    facts = {"name": platform.name, "device": str(platform.device), "notes": list(platform.notes)}
    return facts | {"free_bytes": free, "total_bytes": total}


def _model(config: EngineConfig, platform: "Platform") -> Facts:
    from ferrule.models.checkpoint import Checkpoint
    from ferrule.worker.worker import Worker

    worker = Worker(config, Checkpoint(config), platform, Plugins().families())
    kernels = [
        {
            "operation": operation,
            "kernel": _path(kernel),
            "refusals": {_path(other): reason for other, reason in refusals.items()},
        }
        for operation, kernel, refusals in worker.chooser.choices
    ]
    obstacle = _graph_obstacle(worker)
    return {
        "name": config.model,
        "dtype": str(worker.model.sizes.dtype).removeprefix("torch."),
        "notes": list(worker.model.notes),
        "kernels": kernels,
        "graphs": obstacle is None,
        "graph_obstacle": obstacle,
    }


def _graph_obstacle(worker: "Worker") -> str | None:
    if worker.config.enforce_eager:
        return "enforce_eager is set"
    if worker.platform.graph_backend() is None:
        return "the platform has no graph backend"
    eager = {_path(c.kernel) for c in worker.chooser.choices if not c.kernel.capturable}
    return f"{', '.join(sorted(eager))} cannot be captured" if eager else None


def _path(kernel: type) -> str:
    return f"{kernel.__module__}.{kernel.__qualname__}"


def _tables(report: Report) -> Iterator[Table]:
    yield _table("Versions", report.versions.items())
    rows = [
        (p["name"], p["package"], f"{'chosen' if p['chosen'] else 'not chosen'}: {p['verdict']}")
        for p in report.plugins
    ]
    yield _table("Plugins", rows + [("missing", "", line) for line in report.missing])
    if platform := report.platform:
        free, total = platform["free_bytes"] / 2**30, platform["total_bytes"] / 2**30
        started = f"{platform['name']}, on {platform['device']}"
        memory = f"{free:.1f} GiB free of {total:.1f} GiB"
        notes = [("note", note) for note in platform["notes"]]
        yield _table("Platform", [("started", started), ("memory", memory), *notes])
    if model := report.model:
        graphs = "yes" if model["graphs"] else f"no: {model['graph_obstacle']}"
        facts = [("name", model["name"]), ("dtype", model["dtype"]), ("graphs", graphs)]
        yield _table("Model", facts + [("note", note) for note in model["notes"]])
        yield _table("Kernels", _kernel_rows(model["kernels"]))


def _kernel_rows(choices: list[Facts]) -> Iterator[tuple[str, str]]:
    for choice in choices:
        yield choice["operation"], choice["kernel"]
        for kernel, reason in choice["refusals"].items():
            yield "", f"not {kernel}: {reason}"


def _table(title: str, rows: Iterable[tuple[str, ...]]) -> Table:
    table = Table(Column(title, min_width=12), Column(overflow="fold"), box=None, pad_edge=False)
    for name, *cells in rows:
        table.add_row(*(Text(printable(cell)) for cell in (f"  {name}", *cells)))
    return table
