"""Rates and percentiles, under the keys of vLLM's result file."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ferrule.cli.bench.client.outcome import Outcome


def summarise(
    outcomes: Sequence[Outcome],
    seconds: float | None = None,
    percentiles: Sequence[float] = (99,),
    metrics: Iterable[str] = ("ttft", "tpot", "itl", "e2el"),
) -> dict[str, Any]:
    """Failed requests add only to `failed` and the duration. What was not measured is None.

    `seconds` runs from the first request to the end of the last by default. A clock around `load`
    would count its encoding and parsing too.
    """
    if seconds is None:
        seconds = max(o.end for o in outcomes) - min(o.start for o in outcomes) if outcomes else 0
    good = [outcome for outcome in outcomes if outcome.error is None]
    num_in, num_out = _total(o.input_tokens for o in good), _total(o.output_tokens for o in good)
    num_events = sum(len(outcome.events) for outcome in good)

    def rate(count: int | None) -> float | None:
        return count / seconds if seconds and count is not None else None

    figures = {
        "duration": seconds,
        "completed": len(good),
        "failed": len(outcomes) - len(good),
        "total_input_tokens": num_in,
        "total_output_tokens": num_out,
        "total_events": num_events,
        "request_throughput": rate(len(good)),
        "output_throughput": rate(num_out),
        "total_token_throughput": rate(_total([num_in, num_out])),
        "event_throughput": rate(num_events),
        "max_concurrent_requests": _most_in_flight(good),
    }
    samples = _samples(good)
    for metric in metrics:
        ms = 1000 * np.array(samples[metric])
        names = ["mean", "median", "std", *(f"p{rank:g}" for rank in percentiles)]
        values: list[float | None] = [None] * len(names)
        if len(ms):
            values = np.array([ms.mean(), np.median(ms), ms.std()]).tolist()
            values += np.percentile(ms, percentiles).tolist()
        figures |= {f"{name}_{metric}_ms": v for name, v in zip(names, values, strict=True)}
    return figures


def _samples(good: Sequence[Outcome]) -> dict[str, list[float]]:
    return {
        "ttft": [o.events[0] - o.start for o in good],
        "tpot": [
            (o.end - o.events[0]) / (o.output_tokens - 1)
            for o in good
            if o.output_tokens and o.output_tokens > 1
        ],
        "itl": [after - before for o in good for before, after in pairwise(o.events)],
        "e2el": [o.end - o.start for o in good],
    }


def _total(counts: Iterable[int | None]) -> int | None:
    known = list(counts)
    return None if None in known else sum(filter(None, known))


def _most_in_flight(good: Sequence[Outcome]) -> int:
    changes = sorted([(o.start, 1) for o in good] + [(o.end, -1) for o in good])
    return max(accumulate(change for _, change in changes), default=0)
