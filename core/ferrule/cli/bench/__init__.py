"""`ferrule bench`: times the engine or a server on random prompts."""

import typer

from ferrule.cli.bench import latency, serve, suite, throughput

app = typer.Typer(no_args_is_help=True, help="Time the engine or a server on random prompts.")
app.command()(latency.latency)
app.command()(throughput.throughput)
app.command()(suite.suite)
app.command(cls=serve.Command)(serve.serve)
