"""Follows a prompt through a real model, to the first kernel that departs from its reference."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule.backend import AttentionBackend, Kernel, Platform, Step, Weights
from ferrule.config import EngineConfig
from ferrule.models import weights
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.decoder import Decoder, Operation
from ferrule.testing.numerics import Judge, error
from ferrule.testing.report import Report
from ferrule.testing.steps import Steps, on_host, reference_for
from ferrule.tokens.tokenizer import load_tokenizer
from ferrule.worker.worker import Worker

_PROMPT = (
    "A lighthouse keeper climbs 142 steps each evening. She trims the wick, winds the clockwork "
    "and writes the weather in her log. Explain in two sentences why her lamp has to turn."
)
_DECODES = 2


class _Call(NamedTuple):
    operation: Operation
    arguments: list[object]
    output: Tensor


@torch.inference_mode()
def check_model(platform: Platform, model: str, **options: Any) -> Report:
    """Judges each kernel on the inputs that it really got, so an error is not blamed on the next.

    `options` are those of `LLM`. The host holds the references of one operation at a time.
    """
    config = EngineConfig.from_options(model=model, **options)
    checkpoint, report = Checkpoint(config), Report()
    decoder, files = Worker(config, checkpoint, platform).model, weights.Files(checkpoint)
    prompt = load_tokenizer(config, checkpoint.folder, checkpoint.settings["model_type"]).encode(
        _PROMPT
    )
    weights.load_weights(decoder, files, platform.device)
    attentions = [layer.attention for layer in decoder.layers]
    num_blocks = -(-(len(prompt) + _DECODES) // attentions[0].block_size)
    steps = Steps(attentions, decoder.spec.rope, num_blocks)

    calls: list[_Call] = []
    for operation in list(decoder.operations()):
        _record(decoder, operation, calls)
    token_ids = torch.tensor(prompt, dtype=torch.int32, device=platform.device)
    for i in range(1 + _DECODES):
        hidden = decoder(token_ids, steps.next({"only": len(token_ids)}, decode=i > 0))
        token_ids = decoder.logits(hidden[-1:]).argmax(dim=1).int()

    for operation in dict.fromkeys(call.operation for call in calls):
        name, layer, kernel = operation
        # From the checkpoint again, since the kernel has packed its own.
        judge = _judge(
            kernel, weights.read_weights(decoder, operation, files, torch.device("cpu")), steps
        )
        result = report.result(name, type(kernel))
        for i, call in enumerate(call for call in calls if call.operation == operation):
            when = f"decode step {i}" if i else "the prompt"
            with report.case(result, when if layer is None else f"layer {layer}, {when}"):
                expected, allowed = judge(*call.arguments)
                result.measure(error(call.output, expected), allowed)
    return report


def _record(decoder: Decoder, operation: Operation, calls: list[_Call]) -> None:
    """Puts a recorder in the kernel's place."""

    def recorder(*arguments: Tensor | Step, **named: Tensor) -> Tensor:
        copies = [_keep(argument) for argument in (*arguments, *named.values())]
        kernel: Any = operation.kernel
        output = kernel(*arguments, **named)
        calls.append(_Call(operation, copies, output.to("cpu", copy=True)))
        return output

    owner = decoder if operation.layer is None else decoder.layers[operation.layer]
    setattr(owner, operation.name, recorder)


def _keep(argument: Tensor | Step) -> object:
    return on_host(argument) if isinstance(argument, Step) else argument.to("cpu", copy=True)


def _judge(kernel: Kernel[Any], unpacked: Weights, steps: Steps) -> Judge[Any]:
    if isinstance(kernel, AttentionBackend):
        judge = Judge(reference_for(type(kernel)), kernel.spec, unpacked)
        steps.equip(judge.references)
        return judge
    interface = next(base for base in type(kernel).__mro__ if Kernel in base.__bases__)
    return Judge(interface, kernel.spec, unpacked)
