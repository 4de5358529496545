"""Recurrent layers, with their state in the blocks of the platform's own attention."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ferrule.backend import (
    AttentionBackend,
    AttentionSpec,
    NormSpec,
    Recurrent,
    RecurrentSpec,
    Step,
)
from ferrule.models.choice import Chooser
from ferrule.testing.numerics import Judge, error, loaded, random, random_weights
from ferrule.testing.report import Result, require
from ferrule.testing.steps import equip, on_host, operation_of
from ferrule.testing.trial import Trial, label
from ferrule.worker.steps import Steps

# heads, key heads, key size, value size, convolution size, features
_CASES = (
    (2, 1, 128, 128, 4, "delta norm"),
    (3, 3, 16, 32, 2, "delta norm"),
    (4, 1, 128, 64, 4, "conv_bias"),
    (6, 2, 32, 16, 3, ""),
)


def recurrent(trial: Trial) -> None:
    for case, dtype in zip(_CASES, itertools.cycle(trial.platform.dtypes)):
        heads, key_heads, key_size, value_size, conv_size, names = case
        features: dict[str, Any] = dict.fromkeys(names.split(), True)
        if "norm" in features:
            features["norm"] = NormSpec(dtype=dtype, width=value_size, eps=1e-6)
        spec = RecurrentSpec(
            dtype=dtype,
            heads=heads,
            key_heads=key_heads,
            key_size=key_size,
            value_size=value_size,
            conv_size=conv_size,
            **features,
        )
        for taker, result in trial.takers("recurrent", Recurrent, spec):
            with trial.report.case(result, label(spec)):
                _compare(trial, result, taker, spec)


def _script(steps: Steps) -> Iterator[tuple[str, int, Step]]:
    def step(what: str, counts: dict[str, int], **kind: Any) -> tuple[str, int, Step]:
        return what, sum(counts.values()), steps.next(counts, **kind)[-1]

    size = steps.cache.block_size
    yield step("one prompt", {"a": size})
    yield step("prompts of one token and of many", {"b": 1, "c": 141})
    steps.share("d", "a", size)
    steps.share("e", "a", size)
    counts = {"c": 1, "a": 1, "b": 2, "d": 67}
    yield step("chunks, two of them from one checkpoint", counts, padded=True, moved="ad")
    everyone = dict.fromkeys("abcde", 1)
    yield step("a padded decode that moves states", everyone, decode=True, padded=True, moved="ce")
    yield step("one decode", {"d": 1}, decode=True)
    yield step("a last decode", everyone, decode=True)


def _compare(trial: Trial, result: Result, taker: type[Recurrent], spec: RecurrentSpec) -> None:
    weights = random_weights(spec)
    weights["log_rate"] = torch.linspace(-6, 2, spec.heads)  # from a long memory to next to none
    kernel, judge = trial.load(taker, spec, weights), Judge(Recurrent, spec, weights)
    beside = AttentionSpec(dtype=spec.dtype, heads=1, kv_heads=1, head_size=64, scale=1)
    attention = Chooser(trial.platform).build("attention", AttentionBackend, beside)
    operation = operation_of(kernel)
    steps = Steps(
        [operation_of(attention), operation], trial.platform, [attention.block_size + 150] * 5
    )
    equip(steps, operation, judge.references)
    kernel.blocks.fill_(torch.nan)

    for what, rows, step in _script(steps):
        with trial.report.case(result, f"{label(spec)}, {what}"):
            x = random(step.shape.tokens, spec.in_features, dtype=spec.dtype)
            x[rows:] = torch.nan
            expected, allowed = judge(x, on_host(step), rows=rows)
            found = kernel(given := trial.upload(x), step)
            require(found.dtype == spec.dtype, f"the result is {found.dtype}")
            require(found.shape == (len(x), expected.shape[1]), f"the result is {found.shape}")
            result.measure(error(found[:rows], expected), allowed)
    if trial.wants_time(result):
        plain = loaded(Recurrent, spec, weights, trial.platform)
        equip(steps, operation, [plain])
        result.speedup = trial.speedup(
            *(functools.partial(k, given, step) for k in (kernel, plain))
        )
