"""The operations whose rows are independent: embeddings, norms and linear layers."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from ferrule.backend import (
    Embedding,
    EmbeddingSpec,
    Format,
    Linear,
    LinearSpec,
    Norm,
    NormSpec,
    Spec,
)
from ferrule.testing.numerics import Judge, error, loaded, random, random_weights
from ferrule.testing.report import require
from ferrule.testing.trial import Trial, label

# Each list has sizes that tiled kernels take, and then sizes that leave ragged tiles.
_WIDTHS = (1024, 4096, 128, 576, 50)
_LINEARS = (
    (1024, 512, "norm"),
    (512, 512, ""),
    (512, 256, "norm bias"),
    (512, 256, "norm swiglu"),
    (2048, 128, "residual"),
    (128, 128, "bias residual"),
    (128, 128, "norm bias swiglu residual"),
    (96, 203, ""),
    (72, 50, "norm bias"),
    (576, 136, "norm swiglu"),
    (200, 37, "residual"),
    (256, 192, "norm geglu"),
    (256, 128, "post_norm residual"),
    (256, 128, "norm bias scale residual"),
)
FORMATS = (
    Format("fp8", narrow_inputs=True),
    Format("int4", 128, zeros=True),
    Format("int8", narrow_inputs=True),
    Format("fp8", 128, narrow_inputs=True),
    Format("int4", 32),
    Format("int8"),
    Format("fp4", 32),
    Format("int4", 64, zeros=True, order=True),
    Format("int8", 128, zeros=True),
    Format("fp8"),
    Format("int4"),
)
# Each format has one of these in turn, and the commonest few have them all.
_QUANTISED = (
    (1024, 256, "norm"),
    (512, 128, "norm bias swiglu"),
    (1024, 128, "residual"),
    (256, 128, "post_norm scale residual"),
    (320, 72, "bias"),
)
ROWS = (1, 3, 16, 67, 260)
_LARGE_STEP = 2100
_VOCAB_SIZE = 300


def embedding(trial: Trial) -> None:
    token_ids = torch.randint(_VOCAB_SIZE, (max(ROWS),), dtype=torch.int32)
    token_ids[:2] = torch.tensor([_VOCAB_SIZE - 1, 0])
    for dtype, width in itertools.product(trial.platform.dtypes, _WIDTHS):
        spec = EmbeddingSpec(
            dtype=dtype, vocab_size=_VOCAB_SIZE, width=width, scale=12.0 if width == 128 else 1.0
        )
        compare_rows(trial, "embedding", Embedding, spec, token_ids)


def norm(trial: Trial) -> None:
    for dtype, width in itertools.product(trial.platform.dtypes, _WIDTHS):
        spec = NormSpec(dtype=dtype, width=width, eps=1e-5)
        compare_rows(trial, "norm", Norm, spec, unnormed(max(ROWS), width, dtype))
    spec = NormSpec(dtype=dtype, width=640, eps=1e-5, spans=(384, 128))
    compare_rows(trial, "norm", Norm, spec, unnormed(max(ROWS), 640, dtype).clamp(-4, 4))


def linear(trial: Trial) -> None:
    for dtype, (inputs, outputs, names) in itertools.product(trial.platform.dtypes, _LINEARS):
        rows = _LARGE_STEP if (inputs, dtype) == (512, trial.platform.dtypes[0]) else max(ROWS)
        _linear(trial, "linear", LinearSpec(**features_of(names, inputs, outputs, dtype)), rows)


def quantised_linear(trial: Trial) -> None:
    cases = [
        *itertools.product(FORMATS[:2], _QUANTISED),
        *zip(FORMATS[2:], itertools.cycle(_QUANTISED[:3])),
        (FORMATS[3], _QUANTISED[-1]),
    ]
    for (form, (inputs, outputs, names)), dtype in zip(
        cases, itertools.cycle(trial.platform.dtypes)
    ):
        spec = LinearSpec(**features_of(names, inputs, outputs, dtype), format=form)
        _linear(trial, "quantised linear", spec, max(ROWS))


def _linear(trial: Trial, operation: str, spec: LinearSpec, rows: int) -> None:
    size, dtype = (rows, spec.in_features), spec.dtype
    x = unnormed(*size, dtype) if spec.norm else random(*size, dtype=dtype)
    residual = [random(rows, spec.out_features, dtype=dtype)] * spec.residual
    compare_rows(trial, operation, Linear, spec, x, *residual)


def features_of(names: str, inputs: int, outputs: int, dtype: torch.dtype) -> dict[str, Any]:
    """The fields of a layer's spec."""
    values = {
        "norm": NormSpec(dtype=dtype, width=inputs, eps=1e-5),
        "post_norm": NormSpec(dtype=dtype, width=outputs, eps=1e-5),
        "scale": 0.22,
    }
    sizes = {"dtype": dtype, "in_features": inputs, "out_features": outputs}
    return sizes | {name: values.get(name, True) for name in names.split()}


def unnormed(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """In some rows eps matters, and in others the squares overflow float16."""
    scales = torch.tensor([3, 3e-3, 300])[torch.arange(rows) % 3]
    return (torch.randn(len(scales), width) * scales[:, None]).to(dtype)


def compare_rows(trial: Trial, operation: str, interface: Any, spec: Spec, *inputs: Tensor) -> None:
    weights = random_weights(spec)
    expected, allowed = Judge(interface, spec, weights)(*inputs)
    for taker, result in trial.takers(operation, interface, spec):
        with trial.report.case(result, label(spec)):
            kernel = trial.load(taker, spec, weights)
            for rows in sorted({*ROWS, len(inputs[0])}):
                with trial.report.case(result, f"{label(spec)} rows={rows}"):
                    given = [trial.upload(x[:rows]) for x in inputs]
                    found = kernel(*given)
                    require(found.dtype == spec.dtype, f"the result is {found.dtype}")
                    require(found.shape == expected[:rows].shape, f"the result is {found.shape}")
                    result.measure(error(found, expected[:rows]), allowed)
                    require(torch.equal(given[0].cpu(), inputs[0][:rows]), "it changed its input")
            if trial.wants_time(result):
                pair = kernel, loaded(interface, spec, weights, trial.platform)
                given = [trial.upload(x[:16]) for x in inputs]
                result.speedup = trial.speedup(*(functools.partial(k, *given) for k in pair))
