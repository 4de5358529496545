"""Learns a model's operations from the calls that it makes, since configs do not tell enough."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ferrule.backend import (
    AttentionBackend,
    AttentionSpec,
    Clamp,
    Experts,
    ExpertsSpec,
    Platform,
    Weights,
)
from ferrule.errors import FerruleError
from ferrule.models.operation import Operation
from ferrule.models.rope import Rope
from ferrule.protocol import Reach

_HARMLESS = {"position_ids", "cache_position"}
_WAITING = {"_local_scalar_dense", "is_nonzero", "item", "nonzero", "_unique2", "masked_select"}
_HOST = torch.device("cpu")
_COPYING = {"to", "type_as", "_to_copy", "copy_"}


class Probe:
    """Its two methods stand in for ferrule's kernels during one forward pass."""

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self.attentions: list[Operation] = []
        """In the order of the calls."""
        self.mixtures: dict[Any, Operation] = {}
        """By module. One that ferrule's experts cannot stand for is left out."""
        self.sinks: dict[Operation, Tensor] = {}
        self._inputs: list[tuple[Tensor, Tensor]] = []

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, rule: Any, **options: Any
    ) -> Tensor:
        sinks = options.pop("s_aux", None)
        if unknown := {name for name, x in options.items() if isinstance(x, Tensor)} - _HARMLESS:
            raise FerruleError(f"its attention takes {min(unknown)}, which ferrule's does not")
        reach = _reach(rule, self._max_length, q.device)
        spec = AttentionSpec(
            dtype=q.dtype,
            heads=q.shape[1],
            kv_heads=k.shape[1],
            head_size=-(-max(q.shape[3], v.shape[3]) // 2) * 2,
            scale=float(options.get("scaling") or q.shape[3] ** -0.5),
            window=reach.window,
            chunk=reach.chunk,
            soft_cap=options.get("softcap"),
            sinks=sinks is not None,
        )
        operation = Operation(AttentionBackend, spec, rope=Rope(spec.head_size))
        operation.name, operation.layer = "attention", len(self.attentions)
        for (old_k, old_v), old in zip(self._inputs, self.attentions, strict=True):
            if old_k is k and old_v is v and old.spec == spec and old.shares is None:
                operation.shares = old
        if sinks is not None:
            self.sinks[operation] = sinks
        self.attentions.append(operation)
        self._inputs.append((k, v))
        return blank_attention(module, q, k, v)

    def experts(self, module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if spec := _experts_spec(module, ids.shape[1]):
            self.mixtures[module] = operation = Operation(Experts, spec)
            operation.name, operation.layer = "experts", len(self.attentions) - 1
        return torch.zeros_like(x)


def blank_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
    return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])


def take_experts(module: Any) -> Weights:
    """Removes the weights from the module, and returns them in the contract's layout."""
    weights = {}
    for name in "gate_up", "down":
        weight = module._parameters.pop(f"{name}_proj").data
        weights[name] = weight.mT if module.is_transposed else weight
        if module.has_bias:
            weights[f"{name}_bias"] = module._parameters.pop(f"{name}_proj_bias").data
    for name in () if module.is_concatenated else weights.keys() & {"gate_up", "gate_up_bias"}:
        weights[name] = torch.cat([weights[name][:, ::2], weights[name][:, 1::2]], dim=1)
    return {name: weight.contiguous() for name, weight in weights.items()}


class Habits(TorchDispatchMode):
    """Watches a forward pass that has been given its positions."""

    def __init__(self, num_tokens: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._num_tokens = num_tokens
        self.waits = False
        """It moves data between the host and the device, which no graph can replay."""
        self.counts = False
        """It numbers the tokens, which goes wrong in a packed row, if only past some length."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = op.overloadpacket.__name__, op(*args, **kwargs or {})
        self.waits |= name in _WAITING or _transfers(name, args, result)
        self.counts |= name == "arange" and len(result) == self._num_tokens
        return result


def _transfers(name: str, args: Any, result: Any) -> bool:
    if name == "lift_fresh":  # all that shows of torch.tensor(..., device=...)
        return result.device != _HOST
    return name in _COPYING and any(
        x.device != result.device for x in args[:2] if torch.is_tensor(x)
    )


def _reach(rule: Any, length: int, device: torch.device) -> Reach:
    """`rule` says whether a query sees a key, for any positions."""
    if not callable(rule):
        raise FerruleError("its attention has a mask or a bias of its own")
    everyone = torch.arange(length, device=device)
    zero = everyone[0]
    span = int(rule(zero, zero, everyone, zero).sum())
    queries = sorted({0, min(span, length - 1), min(span + 1, length - 1), length // 2, length - 1})
    for reach in Reach(), Reach(window=span), Reach(chunk=span):
        if all(
            torch.equal(
                rule(zero, zero, everyone[q], everyone),
                (everyone >= reach.oldest(q)) & (everyone <= q),
            )
            for q in queries
        ):
            return reach
    raise FerruleError("its mask is not causal, nor a sliding window, nor chunked")


def _experts_spec(module: Any, top_k: int) -> ExpertsSpec | None:
    """Tries each kind of gating on numbers, since a model may have overridden it in any way."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return None
    down = module.down_proj
    count, width, inner = (down.mT if module.is_transposed else down).shape
    plain = ExpertsSpec(
        dtype=down.dtype, width=width, inner=inner, experts=count, top_k=top_k, bias=module.has_bias
    )
    halves = (
        torch.linspace(-20, 20, 64 * inner, device=down.device).sin().mul(20).view(32, 2, inner)
    )
    gate: Callable[[Tensor], Tensor] = module._apply_gate
    theirs = gate((halves if module.is_concatenated else halves.mT).flatten(1)).cpu()
    clamp = Clamp(getattr(module, "limit", 7.0), getattr(module, "alpha", 1.702))
    for spec in plain, dataclasses.replace(plain, clamp=clamp):
        ours = Experts(spec, Platform("reference", "cpu")).gate(halves.flatten(1).cpu())
        if theirs.shape == ours.shape and torch.allclose(theirs, ours, atol=1e-4):
            return spec
    return None
