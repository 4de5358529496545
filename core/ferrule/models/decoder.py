"""The one decoder. A family only describes it, as specs."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor

from ferrule.backend import (
    AttentionBackend,
    AttentionSpec,
    Embedding,
    EmbeddingSpec,
    Kernel,
    Linear,
    LinearSpec,
    Norm,
    NormSpec,
    Step,
)
from ferrule.models.choice import Chooser
from ferrule.models.rope import Rope

Sources = Mapping[str, tuple[str, ...]]
"""For each weight of a kernel, the tensors of the checkpoint that are stacked to make it."""


@dataclass(frozen=True)
class LayerSpec:
    qkv: LinearSpec
    attention: AttentionSpec
    out: LinearSpec
    gate_up: LinearSpec
    down: LinearSpec


@dataclass(frozen=True)
class DecoderSpec:
    embedding: EmbeddingSpec
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    head: LinearSpec
    tied: bool
    """The head's weight is the embedding's."""
    rope: Rope
    sources: Mapping[str, Sources]
    """By operation. `{layer}` in a name stands for the layer's index."""


class Operation(NamedTuple):
    name: str
    layer: int | None
    kernel: Kernel[Any]


class Layer:
    def __init__(self, spec: LayerSpec, attention: type[AttentionBackend], chooser: Chooser):
        self.spec = spec
        self.qkv = chooser.build("qkv", Linear, spec.qkv)
        self.attention = attention(spec.attention, chooser.platform)
        self.out = chooser.build("out", Linear, spec.out)
        self.gate_up = chooser.build("gate_up", Linear, spec.gate_up)
        self.down = chooser.build("down", Linear, spec.down)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        x = self.out(self.attention(self.qkv(x), step), residual=x)
        return self.down(self.gate_up(x), residual=x)


class Decoder:
    def __init__(self, spec: DecoderSpec, chooser: Chooser) -> None:
        self.spec = spec
        self.embedding = chooser.build("embedding", Embedding, spec.embedding)
        attentions = [layer.attention for layer in spec.layers]
        attention = chooser.choose("attention", AttentionBackend, attentions)
        self.layers = [Layer(layer, attention, chooser) for layer in spec.layers]
        self.norm = chooser.build("norm", Norm, spec.norm)
        self.head = chooser.build("head", Linear, spec.head)

    def __call__(self, token_ids: Tensor, step: Step) -> Tensor:
        x = self.embedding(token_ids)
        for layer in self.layers:
            x = layer(x, step)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(hidden))

    def operations(self) -> Iterator[Operation]:
        parts: list[tuple[int | None, object]] = [(None, self), *enumerate(self.layers)]
        for index, part in parts:
            for name, member in vars(part).items():
                if isinstance(member, Kernel):
                    yield Operation(name, index, member)

    def abridged(self) -> Self:
        """With one layer of each kind, which is enough to meet every kernel."""
        short = copy.copy(self)
        short.layers = list({layer.spec: layer for layer in self.layers}.values())
        return short
