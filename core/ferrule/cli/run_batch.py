"""`ferrule run-batch`."""

import contextlib
import signal
from typing import Annotated, Any

from typer import Exit, Option

from ferrule.cli.config_file import ConfigFile
from ferrule.cli.flags import MODEL_HELP, engine_flags, take
from ferrule.cli.serve import AlwaysOn
from ferrule.cli.terminal import note
from ferrule.config import EngineConfig
from ferrule.server.batch_files import Requests, Results
from ferrule.server.config import ServiceConfig, check_lora_options


@engine_flags(ServiceConfig)
def run_batch(
    input_file: Annotated[str, Option("--input-file", "-i", help="A request on each line.")],
    output_file: Annotated[str, Option("--output-file", "-o", help="A result on each line.")],
    model: Annotated[str, Option(help=MODEL_HELP)],
    config: ConfigFile = None,
    enable_auto_tool_choice: AlwaysOn = True,
    enable_prompt_tokens_details: AlwaysOn = True,
    **options: Any,
) -> None:
    """Answer a file of requests in OpenAI's batch format."""
    serving = take(ServiceConfig, options)
    engine = EngineConfig.from_options(model=model, **options)
    check_lora_options(engine, serving)
    requests = Requests(input_file, serving.max_body_bytes)
    signal.signal(signal.SIGTERM, _leave)
    with contextlib.closing(Results(output_file, requests)) as results:
        from ferrule.server.batch import run_batch

        try:
            status = run_batch(engine, serving, requests, results)
        finally:
            if results.has_begun:
                note(_count(requests, results))
    raise Exit(status)


def _count(requests: Requests, results: Results) -> str:
    count = f"{results.num_answered:,} answered, {results.num_failed:,} failed"
    if num_left := requests.num_lines - results.num_answered - results.num_failed:
        count += f", {num_left:,} not run"
    return f"{count}: see {results.path}"


def _leave(number: int, _: object) -> None:
    """While the model loads."""
    raise SystemExit(128 + number)
