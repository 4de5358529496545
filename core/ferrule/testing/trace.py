"""Follows a prompt through a real model, to the first kernel that departs from its reference."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ferrule.backend import AttentionBackend, Kernel, Platform, Step, Weights
from ferrule.config import EngineConfig
from ferrule.models import weights
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.decoder import Decoder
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
    prompt = load_tokenizer(config, checkpoint.folder).encode(_PROMPT)
    weights.load_weights(decoder, files, platform.device)
    attentions = [layer.attention for layer in decoder.layers]
    num_blocks = -(-(len(prompt) + _DECODES) // attentions[0].block_size)
    steps = Steps(attentions, decoder.spec.rope, num_blocks)

    operations = list(decoder.operations())
    operations = operations[:1] + operations[3:] + operations[1:3]  # the layers precede the head
    calls = [_record(decoder, *operation) for operation in operations]
    token_ids = torch.tensor(prompt, dtype=torch.int32, device=platform.device)
    for i in range(1 + _DECODES):
        hidden = decoder(token_ids, steps.next({0: len(token_ids)}, decode=i > 0))
        token_ids = decoder.logits(hidden[-1:]).argmax(dim=1).int()

    for (operation, layer, kernel), made in zip(operations, calls, strict=True):
        interface: Any = next(base for base in type(kernel).__mro__ if Kernel in base.__bases__)
        if isinstance(kernel, AttentionBackend):
            interface = reference_for(type(kernel))
        judge = Judge(interface, kernel.spec, _read(decoder, files, operation, layer, kernel))
        if isinstance(kernel, AttentionBackend):
            steps.equip(judge.references)
        result = report.result(operation, type(kernel))
        for i, call in enumerate(made):
            when = f"decode step {i}" if i else "the prompt"
            with report.case(result, when if layer is None else f"layer {layer}, {when}"):
                expected, allowed = judge(*call.arguments)
                result.measure(error(call.output, expected), allowed)
    return report


def _record(decoder: Decoder, operation: str, layer: int | None, kernel: Any) -> list[_Call]:
    """Puts a recorder in the kernel's place, and returns the list that it fills."""
    calls = []

    def recorder(*arguments: Tensor | Step, **named: Tensor) -> Tensor:
        copies = [_keep(argument) for argument in (*arguments, *named.values())]
        output = kernel(*arguments, **named)
        calls.append(_Call(copies, output.to("cpu", copy=True)))
        return output

    setattr(decoder if layer is None else decoder.layers[layer], operation, recorder)
    return calls


def _keep(argument: Tensor | Step) -> object:
    return on_host(argument) if isinstance(argument, Step) else argument.to("cpu", copy=True)


def _read(
    decoder: Decoder, files: weights.Files, operation: str, layer: int | None, kernel: Kernel[Any]
) -> Weights:
    sources, read = decoder.spec.sources, {}
    for role, shape in kernel.spec.weight_shapes.items():
        read[role] = out = torch.empty(shape, dtype=kernel.spec.dtype)
        if decoder.spec.tied and operation in ("embedding", "head"):
            files.read_tied([*sources["embedding"][role], *sources["head"][role]], out)
        else:
            files.read([name.format(layer=layer) for name in sources[operation][role]], out)
    return read
