"""The operations whose rows are independent: embeddings, norms and linear layers."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from ferrule.backend import Embedding, EmbeddingSpec, Linear, LinearSpec, Norm, NormSpec, Spec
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
        features: dict[str, Any] = dict.fromkeys(names.split(), True)
        if "norm" in features:
            features["norm"] = NormSpec(dtype=dtype, width=inputs, eps=1e-5)
        if "post_norm" in features:
            features["post_norm"] = NormSpec(dtype=dtype, width=outputs, eps=1e-5)
        if "scale" in features:
            features["scale"] = 0.22
        spec = LinearSpec(dtype=dtype, in_features=inputs, out_features=outputs, **features)
        rows = _LARGE_STEP if (inputs, dtype) == (512, trial.platform.dtypes[0]) else max(ROWS)
        x = unnormed(rows, inputs, dtype) if spec.norm else random(rows, inputs, dtype=dtype)
        residual = [random(len(x), outputs, dtype=dtype)] * spec.residual
        compare_rows(trial, "linear", Linear, spec, x, *residual)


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
