"""A load generator for OpenAI-compatible servers: `summarise(await load(url, bodies))`."""

from ferrule.cli.bench.client.generator import first_model, load
from ferrule.cli.bench.client.outcome import Outcome
from ferrule.cli.bench.client.summary import summarise

__all__ = ["Outcome", "first_model", "load", "summarise"]
