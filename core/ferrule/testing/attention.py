"""Attention, driven through the contract alone: the cache's layout is the plugin's own affair."""

import functools
import itertools
from collections.abc import Iterator

import torch

from ferrule.backend import AttentionBackend, AttentionSpec, NormSpec, Step
from ferrule.models.rope import Rope
from ferrule.testing.numerics import Judge, error, loaded, random, random_weights
from ferrule.testing.report import Result, require
from ferrule.testing.steps import Steps, on_host, reference_for
from ferrule.testing.trial import Trial, label

# heads, KV heads, head size, q/k norm, window, and the longest prompt
_CASES = (
    (4, 2, 128, True, None, 150),
    (2, 1, 128, False, None, 2200),
    (7, 1, 64, False, None, 150),
    (2, 2, 64, False, 70, 200),
    (2, 1, 128, True, 128, 200),
    (3, 1, 80, False, None, 40),
)


def attention(trial: Trial) -> None:
    for dtype, case in itertools.product(trial.platform.dtypes, _CASES):
        heads, kv_heads, size, normed, window, longest = case
        spec = AttentionSpec(
            dtype=dtype,
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            scale=0.75 * size**-0.5,  # not the default of any library
            qk_norm=NormSpec(dtype=dtype, width=size, eps=1e-6) if normed else None,
            window=window,
        )
        for taker, result in trial.takers("attention", AttentionBackend, spec):
            with trial.report.case(result, label(spec)):
                _compare(trial, result, taker, spec, longest)


def _script(steps: Steps, prefix: int, longest: int) -> Iterator[tuple[str, int, Step]]:
    """What each step is, how many of its tokens are not padding, and the step."""

    def step(what: str, counts: dict[str, int], **kind: bool) -> tuple[str, int, Step]:
        return what, sum(counts.values()), steps.next(counts, **kind)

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
    trial: Trial, result: Result, taker: type[AttentionBackend], spec: AttentionSpec, longest: int
) -> None:
    weights, reference, size = random_weights(spec), reference_for(taker), taker.block_size
    kernel, judge = trial.load(taker, spec, weights), Judge(reference, spec, weights)
    prefix = -(-128 // size) * size
    lengths = prefix + 4, longest + 42, 6, 3, 11, prefix + 7  # what the script's requests own
    num_blocks = sum(-(-length // size) for length in lengths)
    rope = Rope(1e4 ** -torch.linspace(0, 1, spec.head_size // 2), 1, num_blocks * size)
    steps = Steps([kernel], rope, num_blocks)
    steps.equip(judge.references)
    width = (spec.heads + 2 * spec.kv_heads) * spec.head_size

    # Earlier requests leave NaN in every slot.
    poison = torch.full((num_blocks * size, width), torch.nan, dtype=spec.dtype)
    kernel(trial.upload(poison), steps.next({str(i): size for i in range(num_blocks)}))
    steps.clear()

    for what, rows, step in _script(steps, prefix, longest):
        with trial.report.case(result, f"{label(spec)}, {what}"):
            qkv = random(step.shape.tokens, width, dtype=spec.dtype)
            qkv[rows:] = torch.nan
            expected, allowed = judge(qkv, on_host(step), rows=rows)
            found = kernel(trial.upload(qkv), step)
            require(found.dtype == spec.dtype, f"the result is {found.dtype}")
            require(found.shape == (len(qkv), expected.shape[1]), f"the result is {found.shape}")
            result.measure(error(found[:rows], expected), allowed)
    if trial.wants_time(result):
        plain = loaded(reference, spec, weights, trial.platform)
        steps.equip([plain])
        calls = (functools.partial(each, trial.upload(qkv), step) for each in (kernel, plain))
        result.speedup = trial.speedup(*calls)
