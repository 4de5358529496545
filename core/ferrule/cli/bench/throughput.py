"""`ferrule bench throughput`."""

from typing import Annotated, Any

import typer

from ferrule.cli.bench import timing
from ferrule.cli.flags import engine_flags
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError


@engine_flags()
def throughput(
    model: timing.Model,
    input_len: timing.InputLen = 1024,
    output_len: timing.OutputLen = 128,
    prefix_len: timing.PrefixLen = 0,
    num_prompts: Annotated[int, typer.Option(min=1, help="Requests in all.")] = 1000,
    n: timing.Samples = 1,
    dataset_name: Annotated[str, typer.Option(hidden=True)] = "random",
    disable_detokenize: timing.DisableDetokenize = False,
    output_json: timing.OutputJson = None,
    **options: Any,
) -> None:
    """Time many requests that arrive at once."""
    if dataset_name != "random":
        raise FerruleError(f"ferrule has no dataset {dataset_name!r}: pass --dataset-name random")
    bench = timing.Bench(EngineConfig.from_options(model=model, **options))
    requests = [(input_len, output_len)] * num_prompts
    seconds = bench.seconds(requests, prefix_len, n=n, detokenize=not disable_detokenize)
    num_in, num_out = num_prompts * (prefix_len + input_len), num_prompts * n * output_len
    total = num_in + num_out

    print(
        f"Throughput: {num_prompts / seconds:.2f} requests/s, "
        f"{total / seconds:.2f} total tokens/s, {num_out / seconds:.2f} output tokens/s"
    )
    print(f"Total num prompt tokens: {num_in}")
    print(f"Total num output tokens: {num_out}")
    figures = {
        "elapsed_time": seconds,
        "num_requests": num_prompts,
        "total_num_tokens": total,
        "requests_per_second": num_prompts / seconds,
        "tokens_per_second": total / seconds,
    }
    timing.save(figures, output_json)
