"""Follows a prompt through a real model, to the first kernel that departs from its reference."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule.backend import Platform, Router, Routing, Step
from ferrule.config import EngineConfig
from ferrule.discovery import Plugins
from ferrule.models import weights
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.operation import Operation
from ferrule.models.stores import Files
from ferrule.testing.moe import judge_routing
from ferrule.testing.numerics import HOST, Judge, error
from ferrule.testing.report import Report
from ferrule.testing.steps import equip, on_host, reference_for
from ferrule.tokens.tokenizer import load_tokenizer
from ferrule.worker.steps import Steps
from ferrule.worker.worker import Worker

_PROMPT = (
    "A lighthouse keeper climbs 142 steps each evening. She trims the wick, winds the clockwork "
    "and writes the weather in her log. Explain in two sentences why her lamp has to turn."
)
_DECODES = 2


class _Call(NamedTuple):
    arguments: list[Any]
    output: Any


@torch.inference_mode()
def check_model(platform: Platform, model: str, **options: Any) -> Report:
    """Judges each kernel on the inputs that it really got, so an error is not blamed on the next.

    `options` are those of `LLM`. The host holds the references of one operation at a time.
    """
    config = EngineConfig.from_options(model=model, model_impl="ferrule", **options)
    checkpoint, report = Checkpoint(config), Report()
    worker = Worker(config, checkpoint, platform, Plugins().families())
    decoder, files = worker.model, Files(checkpoint, HOST)
    tokenizer = load_tokenizer(config, checkpoint.folder, checkpoint.settings["model_type"])
    prompt = tokenizer.encode(_PROMPT)
    decoder.load(config, checkpoint, worker.chooser)
    steps = Steps(decoder.operations(), platform, [len(prompt) + _DECODES])

    calls = {operation: _record(operation) for operation in decoder.operations()}
    token_ids = torch.tensor(prompt, dtype=torch.int32, device=platform.device)
    for i in range(1 + _DECODES):
        hidden = decoder(token_ids, steps.next({"only": len(token_ids)}, decode=i > 0))
        token_ids = decoder.logits(hidden[-1:]).argmax(dim=1).int()

    for operation, made in calls.items():
        # From the checkpoint again, since the kernel has packed its own.
        unpacked = weights.read_weights(operation, files)
        kernel = type(operation.kernel)
        judge = Judge(reference_for(kernel, operation.interface), operation.spec, unpacked)
        equip(steps, operation, judge.references)
        result, layer = report.result(operation.name, kernel), operation.layer
        for i, (arguments, output) in enumerate(made):
            when = f"decode step {i}" if i else "the prompt"
            with report.case(result, when if layer is None else f"layer {layer}, {when}"):
                if isinstance(exact := judge.references[0], Router):
                    judge_routing(result, exact, arguments[0], output)
                else:
                    expected, allowed = judge(*arguments)
                    result.measure(error(output, expected), allowed)
    return report


def _record(operation: Operation) -> list[_Call]:
    """Puts a recorder around the kernel, and returns the list that it will fill."""
    calls = []

    def recorder(*arguments: Any, **named: Any) -> Any:
        copies = [_keep(argument) for argument in (*arguments, *named.values())]
        output = operation.kernel(*arguments, **named)
        calls.append(_Call(copies, _keep(output)))
        return output

    operation.run = recorder
    return calls


def _keep(value: Tensor | Step | Routing) -> Any:
    if isinstance(value, Routing):
        return Routing(*map(_keep, value))
    return on_host(value) if isinstance(value, Step) else value.to("cpu", copy=True)
