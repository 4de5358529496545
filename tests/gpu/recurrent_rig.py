"""Runs the recurrent kernels beside their float32 reference, on steps that the worker lays out."""

import dataclasses
from typing import NamedTuple

import torch

from ferrule.backend import NormSpec, Recurrent, RecurrentSpec
from ferrule.testing.numerics import loaded, random_weights
from ferrule.testing.steps import equip, operation_of
from ferrule.worker.steps import Steps
from ferrule_gpu.attention import GpuAttention
from ferrule_gpu.recurrent import GpuRecurrent
from tests.gpu import rig


def recurrent_spec(heads, key_heads, key_size, value_size, features, conv=4, dtype=torch.bfloat16):
    on = dict.fromkeys(features.split(), True)
    if "norm" in on:
        on["norm"] = NormSpec(dtype=dtype, width=value_size, eps=1e-6)
    sizes = {"heads": heads, "key_heads": key_heads, "key_size": key_size, "value_size": value_size}
    return RecurrentSpec(dtype=dtype, **sizes, conv_size=conv, **on)


class Model(NamedTuple):
    spec: RecurrentSpec
    lender: tuple[int, int] | None = None
    """The KV heads and head size of its attention."""

    @property
    def block_words(self):
        return GpuAttention.block_size * self.lender[0] * self.lender[1] // 2

    def with_heads(self, heads):
        key_heads = -(-heads * self.spec.key_heads // self.spec.heads)
        return self._replace(spec=dataclasses.replace(self.spec, heads=heads, key_heads=key_heads))


MODELS = {
    "qwen3-next": Model(recurrent_spec(32, 16, 128, 128, "delta norm"), (2, 256)),
    "granite-4.0-h-tiny": Model(recurrent_spec(48, 1, 128, 64, "conv_bias"), (4, 128)),
    "granite-4.0-h-small": Model(recurrent_spec(128, 1, 128, 64, "conv_bias"), (8, 128)),
}


class RecurrentPair:
    """Requests of these lengths, in shuffled blocks that start full of NaN."""

    def __init__(self, model, on, lengths, log_rates=(-6, 2)):
        self.spec = spec = model.spec
        weights = random_weights(spec) | {"log_rate": torch.linspace(*log_rates, spec.heads)}
        self.kernel = loaded(GpuRecurrent, spec, weights, on)
        exact = dataclasses.replace(spec, dtype=torch.float32)
        self.reference = loaded(Recurrent, exact, weights, on)
        operations = [operation_of(self.kernel)]
        if model.lender:
            lender = rig.attention_spec(model.lender[0], *model.lender)
            operations.append(operation_of(GpuAttention(lender, on)))
        self.steps = Steps(operations, on, lengths)
        equip(self.steps, operations[0], [self.reference])
        self.kernel.blocks.fill_(torch.nan)

    def step(self, counts, **options):
        decode = set(counts.values()) == {1}
        return self.steps.next(counts, decode=decode, **options)[-1]

    def error(self, counts, edit=None, **options):
        """Adds `counts[request]` tokens to each request. `edit` changes the input in place."""
        step, rows = self.step(counts, **options), sum(counts.values())
        x = rig.random(step.shape.tokens, self.spec.in_features, dtype=self.spec.dtype)
        if edit:
            edit(x)
        x[rows:] = torch.nan
        return rig.error(self.kernel(x, step)[:rows], self.reference(x.float(), step)[:rows])
