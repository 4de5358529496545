"""Random inputs, the references that judge a kernel, and how far from them it may be."""

import dataclasses
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ferrule.backend import (
    AttentionSpec,
    Experts,
    Format,
    Kernel,
    Linear,
    MatrixSpec,
    Platform,
    Spec,
    Weights,
)
from ferrule.models.quantisation.rounding import narrow

K = TypeVar("K", bound=Kernel[Any])

HOST = Platform("reference", "cpu")
"""The references run here, since the device's own torch operations are on trial too."""

_SLACK = 3
_FLOAT32_NOISE = 1e-5  # what the order of a long sum can change


def random(*shape: int, dtype: torch.dtype, std: float = 1.0) -> Tensor:
    return (torch.randn(shape) * std).to(dtype)


def random_weights(spec: Spec) -> Weights:
    """Each moves the output: a norm's weight is not one, nor a bias zero."""
    if isinstance(spec, MatrixSpec) and (form := spec.format):
        weights = random_weights(dataclasses.replace(spec, format=None))
        for name in spec.matrices:
            weights |= _quantised(weights[name], form, name)
        return weights
    return {
        name: random_weight(name, shape, spec.weight_dtype(name))
        for name, shape in spec.weight_shapes.items()
    }


def _quantised(matrix: Tensor, form: Format, name: str) -> Weights:
    """Neighbouring groups differ in their scales and zeros, and the columns are shuffled."""
    groups = form.in_groups(matrix.float())
    gains, shifts = torch.rand(2, *groups.shape[:-1], 1)
    groups = (groups + (shifts - 0.5) * groups.std() * form.zeros) * (0.4 + gains)
    made = narrow(groups.flatten(-2)[..., : matrix.shape[-1]], form)
    if made.order is not None:
        made = made._replace(order=torch.rand(made.order.shape).argsort().int())
    return made.as_weights(name)


def random_weight(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if name.endswith("bias"):
        return random(*shape, dtype=dtype, std=0.3)
    if name == "cache_scales":  # so that even the smallest lets int8 hold the tests' keys
        return (1 + torch.rand(shape)) / 16
    if len(shape) == 1:
        return random(*shape, dtype=dtype, std=0.3) + 1
    return random(*shape, dtype=dtype, std=shape[-1] ** -0.5)


def error(found: Tensor, expected: Tensor) -> float:
    """The worst row's relative distance, so that it cannot hide among many. NaN is infinite."""
    distance = (found.cpu().float() - expected).norm(dim=-1)
    relative = distance / expected.norm(dim=-1).clamp(min=1e-30)
    return relative.nan_to_num(torch.inf, torch.inf).max().item()


def tolerance(plain: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """A few times what plain torch loses in this dtype, which is at least one rounding."""
    return _SLACK * max(error(plain, expected), torch.finfo(dtype).eps / 2, _FLOAT32_NOISE)


def loaded(kernel: type[K], spec: Spec, weights: Weights, platform: Platform) -> K:
    made = kernel(spec, platform)
    device, dtype_of = platform.device, spec.weight_dtype
    made.load({name: w.to(device, dtype_of(name), copy=True) for name, w in weights.items()})
    return made


class RoundingLinear(Linear):
    def matmul(self, x: Tensor) -> Tensor:
        return super().matmul(_rounded(x, self.spec))


class RoundingExperts(Experts):
    def _matmul(self, name: str, index: int, x: Tensor) -> Tensor:
        return super()._matmul(name, index, _rounded(x, self.spec))


def _rounded(x: Tensor, spec: MatrixSpec) -> Tensor:
    if spec.format is None or not spec.format.narrow_inputs:
        return x
    form = Format(spec.format.codes)
    return form.widen(narrow(x, form)).to(x.dtype)


class Judge(Generic[K]):
    """An operation's reference, twice: in float32 for the answer, and in the spec's dtype.

    The second also rounds what the spec lets a kernel round: its cache, or its products' inputs.
    """

    def __init__(self, interface: type[K], spec: Spec, weights: Weights) -> None:
        exact = dataclasses.replace(spec, dtype=torch.float32)
        if isinstance(exact, AttentionSpec):
            exact = dataclasses.replace(exact, cache_codes=None)
        rounds = isinstance(spec, MatrixSpec) and spec.format and spec.format.narrow_inputs
        plain: Any = interface
        if rounds:
            plain = RoundingLinear if issubclass(interface, Linear) else RoundingExperts
        self.references: list[K] = [
            loaded(interface, exact, weights, HOST),
            loaded(plain, spec, weights, HOST),
        ]

    def __call__(self, *arguments: object, rows: int | None = None) -> tuple[Tensor, float]:
        """The answer's first rows, and the error that they may have."""
        references: list[Any] = self.references
        given = references[1].spec.dtype
        expected, plain = (
            reference(*(_cast(x, given, reference.spec.dtype) for x in arguments))[:rows]
            for reference in references
        )
        return expected, tolerance(plain, expected, plain.dtype)


def _cast(x: object, given: torch.dtype, dtype: torch.dtype) -> object:
    return x.to(dtype, copy=True) if isinstance(x, Tensor) and x.dtype == given else x
