"""`ferrule bench`: times the engine on random prompts."""

import typer

from ferrule.cli.bench import latency, suite, throughput

app = typer.Typer(no_args_is_help=True, help="Time the engine on random prompts.")
app.command()(latency.latency)
app.command()(throughput.throughput)
app.command()(suite.suite)
