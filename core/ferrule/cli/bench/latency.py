"""`ferrule bench latency`."""

import statistics
from typing import Annotated, Any

import typer

from ferrule.cli.bench import timing
from ferrule.cli.flags import engine_flags
from ferrule.config import EngineConfig

PERCENTILES = 10, 25, 50, 75, 90, 99


@engine_flags()
def latency(
    model: timing.Model,
    input_len: timing.InputLen = 32,
    output_len: timing.OutputLen = 128,
    batch_size: Annotated[int, typer.Option(min=1, help="Requests in the batch.")] = 8,
    n: timing.Samples = 1,
    num_iters_warmup: Annotated[int, typer.Option(min=0, help="Runs that do not count.")] = 10,
    num_iters: Annotated[int, typer.Option(min=1, help="Runs that count.")] = 30,
    disable_detokenize: timing.DisableDetokenize = False,
    output_json: timing.OutputJson = None,
    **options: Any,
) -> None:
    """Time one batch from start to finish, many times."""
    import numpy as np

    from ferrule.progress import Progress

    bench = timing.Bench(EngineConfig.from_options(model=model, **options))
    batch = [(input_len, output_len)] * batch_size
    runs = Progress(range(num_iters_warmup + num_iters), desc="Runs", disable=None, leave=False)
    times = [bench.seconds(batch, n=n, detokenize=not disable_detokenize) for _ in runs]
    latencies = times[num_iters_warmup:]
    mean = statistics.fmean(latencies)
    percentiles = {rank: float(np.percentile(latencies, rank)) for rank in PERCENTILES}

    print(f"Avg latency: {mean:.6f} seconds")
    for rank, seconds in percentiles.items():
        print(f"{rank}% percentile latency: {seconds:.6f} seconds")
    figures = {"avg_latency": mean, "latencies": latencies, "percentiles": percentiles}
    timing.save(figures, output_json)
