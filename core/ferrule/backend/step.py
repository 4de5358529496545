"""One step of the engine, as kernels see it.

Device tensors are contiguous, and int32 or float32. Steps of one shape have them at the same
addresses, and nothing writes to them while the step runs.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]
Array = TypeVar("Array", Tensor, Ints)


class Shape(NamedTuple):
    """All that a graph may depend on. Sizes include any padding."""

    tokens: int
    requests: int
    context: int
    """No request is longer than this, new tokens included."""
    decode: bool
    """Each request adds one token, and reads no slot that another writes in this step."""
    shared_prefix: bool = False
    """A hint: much of what this decode step reads is in blocks that its requests share."""


@dataclass(frozen=True)
class Layout(Generic[Array]):
    """Where a step's tokens belong. Each request has at least one, and they lie side by side.

    Padding is made of dummy requests whose slots are distinct and in blocks of their own, so it
    needs no special case. What it computes is thrown away, and may be NaN.
    """

    positions: Array
    """[tokens] Within the request."""
    slots: Array
    """[tokens] In the cache: block * block_size + offset."""
    query_starts: Array
    """[requests + 1] Request i has the tokens from query_starts[i] to query_starts[i + 1]."""
    lengths: Array
    """[requests] Cached tokens and new ones together."""
    block_table: Array
    """[requests, blocks of the context] Entries past a length are valid blocks, but not its own."""


class Filters(NamedTuple):
    """[requests] each. They apply in this order, and each keeps all tokens that tie at its edge."""

    min_p: Tensor
    top_k: Tensor
    """From 1 to the vocabulary's size."""
    top_p: Tensor


class Adjustments(NamedTuple):
    """Request i takes entry i of the penalties, and row `rows[i]` of the [*, vocabulary] tables."""

    rows: Tensor
    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    bias: Tensor
    """Minus infinity for a token that is forbidden."""
    in_prompt: Tensor
    """bool"""
    output_counts: Tensor


@dataclass(frozen=True)
class Sampling:
    """How to pick each request's next token. A part that no request needs is None."""

    temperature: Tensor
    """[requests] Zero picks the likeliest token."""
    uniform: Tensor
    """[requests] A random number in [0, 1), which follows from the request's seed and length."""
    filters: Filters | None = None
    adjustments: Adjustments | None = None
    num_logprobs: int | None = None
    all_greedy: bool = False
    """A hint that every temperature is zero."""


class Adapters(NamedTuple):
    """Which LoRA slot each token takes."""

    slots: Tensor
    """[tokens] -1 for none."""
    order: Tensor
    """[tokens] The tokens, sorted by slot. Those with none come last."""
    starts: Tensor
    """[slots + 1] Slot i has the tokens order[starts[i] : starts[i + 1]]."""


@dataclass(frozen=True)
class Step(Layout[Tensor]):
    """Layers that keep different caches get steps that differ in slots, block table and plan."""

    shape: Shape
    host: Layout[Ints]
    """The same layout on the host. It is overwritten for the next step."""
    plan: Tensor
    """What `Cached.plan` wrote."""
    sampling: Sampling
    real_tokens: Tensor
    """[1] How many come before the padding."""
    adapters: Adapters | None = None
    memo: dict[Hashable, Any] = field(default_factory=dict)
    """Empty at the start of each step, for layers to share work in. It is no use in a graph."""
