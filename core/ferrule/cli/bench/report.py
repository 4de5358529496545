"""Shows the figures of `ferrule bench serve`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ferrule.cli.terminal import note

TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "max_concurrent_requests": "Peak concurrent requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Requests/s",
    "output_throughput": "Output tokens/s",
    "total_token_throughput": "Total tokens/s",
    "event_throughput": "Streamed events/s",
}
METRICS = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Time between events",
    "e2el": "End to end",
}
MOST_CAUSES = 5


def show(figures: Mapping[str, Any], metrics: Sequence[str], percentiles: Sequence[float]) -> None:
    for key, label in TOTALS.items():
        _row(label, [figures[key]])
    columns = ["mean", "median", *(f"p{rank:g}" for rank in percentiles)]
    print()
    _row("Latency (ms)", columns)
    for metric in metrics:
        _row(METRICS[metric], [figures[f"{column}_{metric}_ms"] for column in columns])
    if figures["total_output_tokens"] is None:
        note("The server did not report the usage of every request, so tokens are not counted.")


def show_causes(errors: Iterable[str | None]) -> None:
    """Each cause once, in the order of the requests."""
    causes = list(Counter(filter(None, errors)).items())
    for cause, count in causes[:MOST_CAUSES]:
        note(f"error: {count} failed: {cause}")
    if others := causes[MOST_CAUSES:]:
        note(f"error: {sum(count for _, count in others)} failed for other causes")


def _row(label: str, cells: Iterable[object]) -> None:
    texts = (f"{c:.2f}" if isinstance(c, float) else "-" if c is None else str(c) for c in cells)
    print(f"{label:24}", *(text.rjust(11) for text in texts))
