"""Attention, driven through the contract alone: the cache's layout is the plugin's own affair."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ferrule.backend import (
    AttentionBackend,
    AttentionSpec,
    LatentAttention,
    LatentSpec,
    NormSpec,
    Paged,
    Step,
)
from ferrule.models.rope import Rope
from ferrule.testing.numerics import Judge, error, loaded, random, random_weights
from ferrule.testing.report import Result, require
from ferrule.testing.steps import equip, on_host, operation_of, reference_for
from ferrule.testing.trial import Trial, label
from ferrule.worker.steps import Steps

# heads, KV heads, head size, features, and the longest prompt
_CASES: tuple[tuple[int, int, int, dict[str, Any], int], ...] = (
    (4, 2, 128, {"qk_norm": True}, 150),
    (2, 1, 128, {}, 2200),
    (7, 1, 64, {}, 150),
    (2, 2, 64, {"window": 70}, 200),
    (2, 1, 128, {"qk_norm": True, "window": 128}, 200),
    (3, 1, 80, {}, 40),
    (4, 1, 64, {"sinks": True, "window": 50}, 200),
    (2, 1, 64, {"sinks": True}, 150),
    (2, 1, 256, {"soft_cap": 1.5}, 150),
    (2, 1, 128, {"qk_norm": True, "late_norm": True}, 40),
    (2, 1, 128, {"chunk": 96}, 200),
    (4, 2, 128, {"qk_norm": True, "cache_codes": "fp8"}, 200),
    (4, 1, 64, {"sinks": True, "window": 50, "cache_codes": "fp8"}, 200),
    (4, 2, 128, {"cache_codes": "int8"}, 200),
)
# heads, and the sizes of the latent, a key, its turned part and a value
_LATENT_CASES = (4, 512, 128, 64, 128), (20, 64, 32, 16, 48)


def attention(trial: Trial) -> None:
    for i, (heads, kv_heads, size, features, longest) in enumerate(_CASES):
        # The plain cases try every dtype, and the rarer features take turns.
        dtypes = trial.platform.dtypes
        for dtype in (
            dtypes if features.keys() <= {"qk_norm", "window"} else [dtypes[i % len(dtypes)]]
        ):
            norm = NormSpec(dtype=dtype, width=size, eps=1e-6) if "qk_norm" in features else None
            spec = AttentionSpec(
                dtype=dtype,
                heads=heads,
                kv_heads=kv_heads,
                head_size=size,
                scale=0.75 * size**-0.5,  # not the default of any library
                qk_norm=norm,
                **{name: value for name, value in features.items() if name != "qk_norm"},
            )
            widths = [(heads + 2 * kv_heads) * size]
            for taker, result in trial.takers("attention", AttentionBackend, spec):
                with trial.report.case(result, label(spec)):
                    _compare(trial, result, (taker, AttentionBackend), spec, size, widths, longest)


def latent(trial: Trial) -> None:
    for dtype, case in itertools.product(trial.platform.dtypes, _LATENT_CASES):
        heads, latent_size, key_size, rope_size, value_size = case
        spec = LatentSpec(
            dtype=dtype,
            heads=heads,
            latent_size=latent_size,
            key_size=key_size,
            rope_size=rope_size,
            value_size=value_size,
            scale=0.75 * key_size**-0.5,
            norm=NormSpec(dtype=dtype, width=latent_size, eps=1e-6),
        )
        widths = [heads * (key_size + rope_size), latent_size + rope_size]
        for taker, result in trial.takers("latent", LatentAttention, spec):
            with trial.report.case(result, label(spec)):
                _compare(trial, result, (taker, LatentAttention), spec, rope_size, widths, 150)


def _script(steps: Steps, prefix: int, longest: int) -> Iterator[tuple[str, int, Step]]:
    """What each step is, how many of its tokens are not padding, and the step."""

    def step(what: str, counts: dict[str, int], **kind: Any) -> tuple[str, int, Step]:
        return what, sum(counts.values()), steps.next(counts, **kind)[0]

    yield step("one prompt", {"a": prefix - 1})
    yield step("prompts beside a decode", {"a": 1, "b": longest, "c": 1})
    yield step("a padded chunk after cached tokens", {"a": 1, "c": 2, "b": 38}, padded=True)
    yield step("a padded decode", dict.fromkeys("abc", 1), decode=True, padded=True)
    yield step("one decode", {"b": 1}, decode=True)
    for reader in "de":
        steps.share(reader, "f", prefix)
    yield step("reading what another writes", {"d": 1, "f": prefix + 5, "e": 9}, padded=True)
    everyone = dict.fromkeys("daecfb", 1)
    yield step("a shared prefix", everyone, decode=True, shared_prefix=True, padded=True)
    yield step("a last decode", everyone, decode=True)


def _compare(
    trial: Trial,
    result: Result,
    classes: tuple[type[Paged[Any]], type[Paged[Any]]],
    spec: AttentionSpec | LatentSpec,
    rope_size: int,
    widths: list[int],
    longest: int,
) -> None:
    """`classes` are the kernel and its interface. Its inputs are columns of one tensor."""
    weights, reference, size = random_weights(spec), reference_for(*classes), classes[0].block_size
    kernel: Any = trial.load(classes[0], spec, weights)
    judge, prefix = Judge(reference, spec, weights), -(-128 // size) * size
    rope = Rope(rope_size, tuple((1e4 ** -torch.linspace(0, 1, rope_size // 2)).tolist()))
    operation = operation_of(kernel, rope=rope)
    lengths = prefix + 4, longest + 42, 6, prefix + 3, prefix + 11, prefix + 7
    steps = Steps([operation], trial.platform, lengths)
    equip(steps, operation, judge.references)

    # Earlier requests leave NaN in every slot.
    poison = torch.full((steps.num_free * size, sum(widths)), torch.nan, dtype=spec.dtype)
    (step,) = steps.next({str(i): size for i in range(steps.num_free)})
    kernel(*trial.upload(poison).split(widths, dim=1), step)
    steps.clear()

    for what, rows, step in _script(steps, prefix, longest):
        with trial.report.case(result, f"{label(spec)}, {what}"):
            x = random(step.shape.tokens, sum(widths), dtype=spec.dtype)
            x[rows:] = torch.nan
            expected, allowed = judge(*x.split(widths, dim=1), on_host(step), rows=rows)
            inputs = trial.upload(x).split(widths, dim=1)
            found = kernel(*inputs, step)
            require(found.dtype == spec.dtype, f"the result is {found.dtype}")
            require(found.shape == (len(x), expected.shape[1]), f"the result is {found.shape}")
            result.measure(error(found[:rows], expected), allowed)
    if trial.wants_time(result):
        plain: Any = loaded(reference, spec, weights, trial.platform)
        equip(steps, operation, [plain])
        calls = (functools.partial(each, *inputs, step) for each in (kernel, plain))
        result.speedup = trial.speedup(*calls)
