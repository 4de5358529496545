"""`ferrule serve`."""

import signal
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from ferrule.cli.config_file import ConfigFile
from ferrule.cli.flags import MODEL_HELP, engine_flags, take
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.server.config import HttpConfig, ServiceConfig, check_lora_options

AlwaysOn = Annotated[bool, Option(hidden=True)]
"""One of vLLM's switches for what needs no asking here."""


class WithLists(TyperCommand):
    """Takes `--api-key a b` for `--api-key a --api-key b`, once the model has been named."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lists = {name for each in self.params if each.multiple for name in each.opts}
        flags = {word.partition("=")[0] for word in args}
        has_model = flags & {"--model", "--config"} or (args and not args[0].startswith("-"))
        spelled_out: list[str] = []
        for word in args:
            follows_item = len(spelled_out) > 1 and spelled_out[-2].replace("_", "-") in lists
            if has_model and follows_item and not word.startswith("-"):
                spelled_out.append(spelled_out[-2])
            spelled_out.append(word)
        return super().parse_args(ctx, spelled_out)


@engine_flags(HttpConfig, ServiceConfig)
def serve(
    model_tag: Annotated[str | None, Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    model: Annotated[str | None, Option(hidden=True)] = None,
    config: ConfigFile = None,
    enable_auto_tool_choice: AlwaysOn = True,
    enable_prompt_tokens_details: AlwaysOn = True,
    enable_request_id_headers: AlwaysOn = True,
    **options: Any,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    if not (model := model_tag or model):
        raise FerruleError("name the model to serve: ferrule serve MODEL")
    http, serving = take(HttpConfig, options), take(ServiceConfig, options)
    engine = EngineConfig.from_options(model=model, **options)
    check_lora_options(engine, serving, http)
    signal.signal(signal.SIGTERM, _leave)

    from ferrule.server.run import serve

    serve(engine, serving, http)


def _leave(*_: object) -> None:
    """While the model loads, and again when the server has drained."""
    raise SystemExit(0)
