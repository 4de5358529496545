"""The `ferrule` command. A command imports the engine when it runs, so help needs no torch."""

import io
import logging
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ferrule import __version__
from ferrule.cli import bench, chat, doctor, plugin, run_batch, serve
from ferrule.cli.flags import engine_errors
from ferrule.cli.terminal import complain
from ferrule.errors import EngineDeadError, FerruleError


class _Root(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Typer itself leaves quietly on Ctrl-C and on a closed pipe."""
        try:
            with engine_errors():
                return super().invoke(ctx)
        except (FerruleError, EngineDeadError) as error:
            complain(error)
            raise typer.Exit(1) from None


app = typer.Typer(
    cls=_Root,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # the boxed form of the help cuts long flags short
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),  # vLLM takes both
    },
)
app.command(cls=serve.WithLists)(serve.serve)
app.command(cls=serve.WithLists)(run_batch.run_batch)
app.command()(chat.chat)
app.command()(doctor.doctor)
app.add_typer(bench.app, name="bench")
app.add_typer(plugin.app, name="plugin")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"ferrule {__version__}")
        raise typer.Exit


@app.callback()
def _ferrule(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run large language models on any accelerator."""


def main() -> None:
    for stream in sys.stdin, sys.stdout:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    logger = logging.getLogger("ferrule")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    app(prog_name="ferrule")
