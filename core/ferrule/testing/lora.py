"""LoRA: slots of differing ranks that are filled, used in any mix, and filled again."""

import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ferrule.backend import Adapters, Lora, LoraSpec
from ferrule.testing.numerics import Judge, error, loaded, random, random_weights
from ferrule.testing.report import Result, require
from ferrule.testing.rowwise import ROWS, features_of, unnormed
from ferrule.testing.trial import Trial, label
from ferrule.worker.adapters import arrange

# inputs, outputs, the ranks that the slots are given, and features
_CASES = (
    (512, 384, (48, 16, 0, 24), "norm"),
    (256, 320, (32, 8, 2), "norm swiglu"),
    (1024, 128, (16, 1), "residual"),
    (256, 192, (8,), "norm geglu"),
    (200, 72, (5, 3, 4, 5, 1), "post_norm scale residual"),
    (128, 128, (160, 64), "scale residual"),
)


def lora(trial: Trial) -> None:
    for (inputs, outputs, ranks, names), dtype in zip(
        _CASES, itertools.cycle(trial.platform.dtypes)
    ):
        features = features_of(names, inputs, outputs, dtype)
        spec = LoraSpec(**features, slots=len(ranks), rank=max(ranks))
        for taker, result in trial.takers("lora", Lora, spec):
            with trial.report.case(result, label(spec)):
                _compare(trial, result, taker, spec, ranks)


def _compare(
    trial: Trial, result: Result, taker: type[Lora], spec: LoraSpec, ranks: tuple[int, ...]
) -> None:
    weights, dtype = random_weights(spec), spec.dtype
    weights |= {name: torch.zeros_like(weights[name]) for name in ("down", "up")}
    kernel, judge = trial.load(taker, spec, weights), Judge(Lora, spec, weights)
    for slot, rank in [*enumerate(reversed(ranks)), *enumerate(ranks)]:
        down = random(rank, spec.in_features, dtype=dtype, std=spec.in_features**-0.5)
        up = random(rank, spec.product_width, dtype=dtype, std=max(rank, 1) ** -0.5)
        kernel.fill(slot, trial.upload(down), trial.upload(up))
        for reference in judge.references:
            reference.fill(slot, down, up)

    def arguments(slots: list[int] | None, rows: int) -> list[Any]:
        size = rows, spec.in_features
        x = unnormed(*size, dtype) if spec.norm else random(*size, dtype=dtype)
        residual = [random(rows, spec.out_features, dtype=dtype)] * spec.residual
        return [x, random(rows, spec.product_width, dtype=dtype), _adapters(slots, spec), *residual]

    def uploaded(x: object) -> Any:
        if isinstance(x, Adapters):
            return Adapters(*map(trial.upload, x))
        return trial.upload(x) if isinstance(x, Tensor) else x

    mixes = [(torch.randint(-1, spec.slots, (rows,)).tolist(), rows) for rows in ROWS]
    for slots, rows in [*mixes, ([0], 1), ([0] * 150, 150), ([-1] * 5, 5), (None, 5)]:
        with trial.report.case(result, f"{label(spec)} rows={rows}"):
            given = arguments(slots, rows)
            expected, allowed = judge(*given)
            found = kernel(*map(uploaded, given))
            require(found.dtype == dtype, f"the result is {found.dtype}")
            require(found.shape == expected.shape, f"the result is {found.shape}")
            result.measure(error(found, expected), allowed)
    if trial.wants_time(result):
        pair = kernel, loaded(Lora, spec, weights, trial.platform)
        given = list(map(uploaded, arguments(*mixes[2])))
        result.speedup = trial.speedup(*(functools.partial(k, *given) for k in pair))


def _adapters(slots: list[int] | None, spec: LoraSpec) -> Adapters | None:
    if slots is None:
        return None
    return Adapters._make(map(torch.from_numpy, arrange(np.array(slots, np.int32), spec.slots)))
