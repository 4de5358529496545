"""The router and the experts, each on its own."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ferrule.backend import (
    Clamp,
    Experts,
    ExpertsSpec,
    Format,
    Groups,
    NormSpec,
    Router,
    RouterSpec,
    Routing,
    Step,
)
from ferrule.testing.numerics import HOST, error, loaded, random, random_weights
from ferrule.testing.report import Result, require
from ferrule.testing.rowwise import FORMATS, ROWS, compare_rows, unnormed
from ferrule.testing.trial import Trial, label

_CORRECTED = {"sigmoid": True, "correction": True, "renormalise": True}
# width, experts, top_k, features
_ROUTERS: tuple[tuple[int, int, int, dict[str, Any]], ...] = (
    (256, 128, 8, {"renormalise": True}),
    (128, 60, 4, {}),
    (192, 32, 4, {"bias": True, "renormalise": True}),
    (128, 16, 1, {"sigmoid": True}),
    (128, 64, 6, {"correction": True, "renormalise": True}),
    (128, 160, 6, {"groups": Groups(8, 3, 1), "scale": 16.0}),
    (256, 256, 8, {**_CORRECTED, "groups": Groups(8, 4, 2), "scale": 2.5}),
    (72, 5, 3, _CORRECTED),
)
# width, inner, experts, top_k, features
_EXPERTS: tuple[tuple[int, int, int, int, dict[str, Any]], ...] = (
    (256, 128, 8, 2, {}),
    (128, 192, 16, 3, {"scale": 0.22}),
    (128, 64, 4, 1, {"weights_input": True}),
    (192, 96, 6, 2, {"bias": True, "clamp": Clamp(1.5, 1.702)}),
    (72, 40, 3, 3, {}),
)


def router(trial: Trial) -> None:
    for (width, count, top_k, features), dtype in zip(
        _ROUTERS, itertools.cycle(trial.platform.dtypes)
    ):
        norm = NormSpec(dtype=dtype, width=width, eps=1e-5)
        spec = RouterSpec(
            dtype=dtype, width=width, experts=count, top_k=top_k, norm=norm, **features
        )
        weights, x = random_weights(spec), unnormed(max(ROWS), width, dtype)
        if spec.correction:  # as published: small differences, which 16 bits would lose
            weights["correction"] = 4 + torch.randn(count) / (10 if spec.sigmoid else count)
        exact = loaded(Router, dataclasses.replace(spec, dtype=torch.float32), weights, HOST)
        for taker, result in trial.takers("router", Router, spec):
            with trial.report.case(result, label(spec)):
                kernel = trial.load(taker, spec, weights)
                for rows in ROWS:
                    with trial.report.case(result, f"{label(spec)} rows={rows}"):
                        real, given = rows - rows // 8, x[:rows].clone()
                        given[real:] = torch.nan
                        step = _step(trial.upload(torch.tensor([real], dtype=torch.int32)))
                        judge_routing(
                            result, exact, given[:real], kernel(trial.upload(given), step)
                        )
                with trial.report.case(result, f"{label(spec)}, a row of NaN"):
                    given[0] = torch.nan
                    _check_ids(spec, kernel(trial.upload(given), step).ids.cpu())
                if trial.wants_time(result):
                    pair = kernel, loaded(Router, spec, weights, trial.platform)
                    calls = (functools.partial(k, trial.upload(x[:16]), step) for k in pair)
                    result.speedup = trial.speedup(*calls)


def judge_routing(result: Result, exact: Router, x: Tensor, found: Routing) -> None:
    """Rounding may tip a near tie, so a few tokens may go to other experts than the reference's."""
    spec, rows = exact.spec, len(x)
    normed, ids, weights = (tensor.cpu() for tensor in found)
    require(normed.dtype == x.dtype, f"the normed input is {normed.dtype}")
    require(weights.dtype == torch.float32, f"the weights are {weights.dtype}")
    _check_ids(spec, ids)
    expected, rounding = exact(x.float(), _step(torch.tensor([rows]))), torch.finfo(x.dtype).eps
    result.measure(error(normed[:rows], expected.normed), max(2 * rounding, 1e-5))
    ours, theirs = (
        torch.zeros(rows, spec.experts).scatter_(1, each.long(), shares)
        for each, shares in ((ids[:rows], weights[:rows]), expected[1:])
    )
    same = (ids[:rows].sort().values == expected.ids.sort().values).all(dim=1)
    tipped = int((~same).sum())
    require(tipped <= 1 + rows * 16 * rounding, f"{tipped} of {rows} tokens went to other experts")
    if same.any():
        result.measure(error(ours[same], theirs[same]), max(6 * rounding, 1e-4))


def experts(trial: Trial) -> None:
    _experts(trial, "experts", _EXPERTS)


def quantised_experts(trial: Trial) -> None:
    cases = [(256, 128, 4, 2, {"format": form}) for form in FORMATS[:-2]]
    *sizes, clamped = _EXPERTS[3]
    _experts(
        trial, "quantised experts", [*cases, (*sizes, clamped | {"format": Format("fp4", 32)})]
    )


def _experts(trial: Trial, operation: str, cases: Iterable[tuple[Any, ...]]) -> None:
    for case, dtype in zip(cases, itertools.cycle(trial.platform.dtypes)):
        width, inner, count, top_k, features = case
        spec = ExpertsSpec(
            dtype=dtype, width=width, inner=inner, experts=count, top_k=top_k, **features
        )
        x, residual = (random(max(ROWS), width, dtype=dtype, std=std) for std in (1.5, 0.1))
        # The first experts are busy, and the last may have no token.
        ids = (torch.rand(len(x), count) - torch.linspace(0, 1, count)).topk(top_k).indices.int()
        compare_rows(trial, operation, Experts, spec, x, ids, torch.rand(ids.shape) + 0.2, residual)


def _check_ids(spec: RouterSpec, ids: Tensor) -> None:
    require(
        ids.dtype == torch.int32 and ids.shape[1:] == (spec.top_k,), "the ids have another form"
    )
    require(bool(((ids >= 0) & (ids < spec.experts)).all()), "an id is not an expert's")
    require(bool(ids.sort().values.diff().all()), "a token has one expert twice")


def _step(real_tokens: Tensor) -> Step:
    """A router reads nothing else of it."""
    blank: dict[str, Any] = dict.fromkeys(Step.__dataclass_fields__)
    return dataclasses.replace(Step(**blank), real_tokens=real_tokens)
