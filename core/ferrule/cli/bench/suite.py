"""`ferrule bench suite`: the workloads by which the engine's speed is tracked."""

import json
import random
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from ferrule.cli.bench.timing import Bench
from ferrule.cli.flags import MODEL_HELP, engine_flags
from ferrule.cli.terminal import note
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError

SETTINGS = {"load_format": "dummy", "skip_tokenizer_init": True}
CONTEXT = 10240
STEPS = 256


def _batch_ms(bench: Bench, size: int, num_in: int, num_out: int = 1) -> float:
    _warm_up, *runs = (bench.seconds([(num_in, num_out)] * size) for _ in range(4))
    return 1000 * statistics.median(runs)


def _step_ms(bench: Bench, size: int, num_in: int) -> float:
    with_steps = _batch_ms(bench, size, num_in, 1 + STEPS)
    return (with_steps - _batch_ms(bench, size, num_in)) / STEPS


def _mixed_rate(bench: Bench, **filters: Any) -> float:
    sampling = {"temperature": 0.6, **filters}
    draw = partial(random.Random(1).randint, 100, 1024)
    ins, outs = ([draw() for _ in range(256)] for _ in range(2))
    bench.seconds([(100, 8)] * 256, **sampling)
    return sum(outs) / bench.seconds(list(zip(ins, outs, strict=True)), **sampling)


def _shared_prefix_rate(bench: Bench) -> float:
    _warm_up, seconds = (bench.seconds([(32, 128)] * 128, shared=4096) for _ in range(2))
    return 128 * 128 / seconds


WORKLOADS: dict[str, tuple[Callable[[Bench], float], str]] = {
    "decode-1": (partial(_step_ms, size=1, num_in=128), "ms/step"),
    "decode-8": (partial(_step_ms, size=8, num_in=512), "ms/step"),
    "decode-64": (partial(_step_ms, size=64, num_in=512), "ms/step"),
    "decode-long": (partial(_step_ms, size=1, num_in=8192), "ms/step"),
    "prefill-128": (partial(_batch_ms, size=1, num_in=128), "ms"),
    "prefill-8192": (partial(_batch_ms, size=1, num_in=8192), "ms"),
    "mixed": (_mixed_rate, "tokens/s"),
    "mixed-top-p": (partial(_mixed_rate, top_k=50, top_p=0.9), "tokens/s"),
    "shared-prefix": (_shared_prefix_rate, "tokens/s"),
}


@engine_flags(**SETTINGS)
def suite(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    only: Annotated[
        str,
        typer.Option(
            help=f"Some of these, with commas: {', '.join(WORKLOADS)}.", show_default=False
        ),
    ] = ",".join(WORKLOADS),
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line a figure.")] = False,
    **options: Any,
) -> None:
    """Time the start, and nine workloads of decode, prefill and mixed traffic."""
    names = [name for name in only.replace(",", " ").split() if name != "start"]
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise FerruleError(f"there is no workload {unknown[0]!r}, only {', '.join(WORKLOADS)}")
    shown = {k: v for k, v in options.items() if k != "hf_token" and v != SETTINGS.get(k)}

    def report(workload: str, value: float, unit: str) -> None:
        row = {"engine": "ferrule", "model": Path(model).name, "options": shown}
        figure = {"workload": workload, "value": round(value, 3), "unit": unit}
        line = json.dumps(row | figure) if as_json else f"{workload:14}{value:12,.3f} {unit}"
        print(line, flush=True)

    start = perf_counter()
    bench = _start(EngineConfig.from_options(model=model, **options))
    report("start", perf_counter() - start, "s")
    failed = False
    for name in names:
        measure, unit = WORKLOADS[name]
        try:
            report(name, measure(bench), unit)
        except FerruleError as error:
            note(f"error: {name}: {error}")
            failed = True
    raise typer.Exit(failed)


def _start(config: EngineConfig) -> Bench:
    """From before torch is imported to the second token."""
    from ferrule.models.checkpoint import Checkpoint

    if config.max_model_len is None:
        longest = Checkpoint(config).settings.get("max_position_embeddings")
        config.max_model_len = min(longest, CONTEXT) if isinstance(longest, int) else None
    bench = Bench(config)
    bench.seconds([(16, 2)])
    return bench
