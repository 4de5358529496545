"""The sampler: its distribution must be the reference's, though its draws need not be."""

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

from ferrule.backend import Adjustments, Filters, Sampler, SamplerSpec, Sampling, TopLogprobs
from ferrule.config import LogprobsMode
from ferrule.testing.numerics import HOST, random
from ferrule.testing.report import Result, require
from ferrule.testing.trial import Trial, label

# temperature, min_p, top_k, top_p
_SETTINGS = (
    (0, 0, math.inf, 1),
    (1, 0, math.inf, 1),
    (0.6, 0, 50, 0.9),
    (1.5, 0, 3, 1),
    (1.5, 0, math.inf, 0.6),
    (0.8, 0.2, math.inf, 1),
    (1, 0, math.inf, 1e-6),
    (2, 0.05, 200, 0.5),
)
_MORE: tuple[tuple[int, LogprobsMode], ...] = (
    (9001, "raw_logprobs"),
    (1003, "raw_logits"),
    (512, "processed_logprobs"),
    (512, "processed_logits"),
)
_ROUNDING = 1e-4
_LOGITS_DRAWN_FROM = 2**21  # for one row's histogram
_FALSE_ALARMS = 1e-6


def sampler(trial: Trial) -> None:
    dtypes = trial.platform.dtypes
    specs = [SamplerSpec(dtype=d, vocab_size=512, logprobs_mode="raw_logprobs") for d in dtypes]
    specs += [SamplerSpec(dtype=dtypes[0], vocab_size=n, logprobs_mode=mode) for n, mode in _MORE]
    for spec in specs:
        for taker, result in trial.takers("sampler", Sampler, spec):
            with trial.report.case(result, label(spec)):
                _compare(trial, result, taker(spec, trial.platform))


def _compare(trial: Trial, result: Result, kernel: Sampler) -> None:
    spec = kernel.spec
    logits = random(len(_SETTINGS), spec.vocab_size, dtype=spec.dtype, std=2)
    everything = _sampling(spec.vocab_size)
    variants = {
        "temperatures": Sampling(everything.temperature, torch.rand(len(logits))),
        "filters": dataclasses.replace(everything, adjustments=None, num_logprobs=0),
        "penalties": dataclasses.replace(everything, uniform=torch.rand(len(logits))),
    }
    for what, sampling in variants.items():
        with trial.report.case(result, f"{label(spec)}, {what}"):
            _check_call(trial, result, kernel, logits, sampling)

    with trial.report.case(result, f"{label(spec)}, a prompt's log-probabilities"):
        token_ids = torch.randint(spec.vocab_size, (len(logits),))
        found = kernel.report(trial.upload(logits), trial.upload(token_ids), 40)
        _check_report(result, spec, found, logits, token_ids, 40)
    with trial.report.case(result, f"{label(spec)}, a grammar's masks"):
        size = len(logits), -(-spec.vocab_size // 32)
        masks, uploaded = torch.randint(-(2**31), 2**31, size).int(), trial.upload(logits)
        restricted = kernel.restrict(uploaded, trial.upload(masks)).cpu()
        expected = Sampler(spec, HOST).restrict(logits, masks)
        require(torch.equal(restricted.float(), expected.float()), "it forbade other tokens")
        require(torch.equal(uploaded.cpu(), logits), "it changed the logits")
    with trial.report.case(result, f"{label(spec)}, the ends of the random range"):
        ends = (torch.arange(len(logits)) % 2) * (1 - 2**-24)
        _draw(trial, kernel, logits, dataclasses.replace(everything, uniform=ends))
    with trial.report.case(result, f"{label(spec)}, NaN and infinite logits"):
        garbage = logits.clone()
        garbage[0::3], garbage[1::3], garbage[2::3, 5] = torch.nan, -torch.inf, torch.inf
        tokens = kernel(trial.upload(garbage), _take(trial, everything)).token_ids.cpu()
        require((tokens[0::3] == -1).all() and (tokens[1::3] == -1).all(), "a token is not -1")
        require(((tokens >= -1) & (tokens < spec.vocab_size)).all(), "a token is out of range")
    if trial.wants_time(result):
        given = trial.upload(logits), _take(trial, variants["filters"])
        pair = kernel, Sampler(spec, trial.platform)
        result.speedup = trial.speedup(*(functools.partial(each, *given) for each in pair))


def _sampling(vocab_size: int) -> Sampling:
    temperature, min_p, top_k, top_p = torch.tensor(_SETTINGS).T.contiguous()
    count = len(temperature)
    repetition, presence, frequency = torch.rand(3, count) + 0.5
    bias, in_prompt, counts = torch.randn(3, 3, vocab_size)
    tables = bias.masked_fill(bias < -1, -torch.inf), in_prompt > 0, counts.relu().int()
    rows = torch.arange(count, dtype=torch.int32).flip(0) % 3
    adjustments = Adjustments(rows, repetition, presence, frequency, *tables)
    filters = Filters(min_p, top_k.clamp(max=vocab_size).int(), top_p)
    return Sampling(temperature, torch.rand(count), filters, adjustments, num_logprobs=5)


def _take(trial: Trial, sampling: Sampling, rows: Any = slice(None)) -> Sampling:
    """These requests' settings, on the device."""

    def take(*columns: Tensor) -> list[Tensor]:
        return [trial.upload(column[rows]) for column in columns]

    filters, by = sampling.filters, sampling.adjustments
    temperature, uniform = take(sampling.temperature, sampling.uniform)
    return Sampling(
        temperature,
        uniform,
        Filters(*take(*filters)) if filters else None,
        Adjustments(*take(*by[:4]), *map(trial.upload, by[4:])) if by else None,
        sampling.num_logprobs,
    )


def _scores(spec: SamplerSpec, logits: Tensor, sampling: Sampling) -> Tensor:
    """The logits as the reference processes them."""
    reference = Sampler(dataclasses.replace(spec, logprobs_mode="processed_logits"), HOST)
    top = reference(logits, dataclasses.replace(sampling, num_logprobs=spec.vocab_size)).logprobs
    assert top is not None
    return torch.empty(logits.shape).scatter_(1, top.token_ids.long(), top.values)


def _draw(trial: Trial, kernel: Sampler, logits: Tensor, sampling: Sampling) -> Tensor:
    """Tokens that the reference could have drawn."""
    given = trial.upload(logits)
    tokens = kernel(given, _take(trial, sampling)).token_ids.cpu()
    require(tokens.dtype == torch.int32, f"the tokens are {tokens.dtype}")
    require(torch.equal(given.cpu(), logits), "it changed the logits")
    scores = _scores(kernel.spec, logits, sampling)
    own = scores.gather(1, tokens.long()[:, None])[:, 0]
    require(own.isfinite().all(), "it drew a token that is forbidden or filtered out")
    best = own >= scores.amax(dim=1) - _ROUNDING
    require(best[sampling.temperature == 0].all(), "a greedy token is not the likeliest")
    return tokens.long()


def _check_call(
    trial: Trial, result: Result, kernel: Sampler, logits: Tensor, sampling: Sampling
) -> None:
    spec, tokens = kernel.spec, _draw(trial, kernel, logits, sampling)
    again, top = kernel(trial.upload(logits), _take(trial, sampling))
    require(torch.equal(again.cpu().long(), tokens), "the same random numbers gave other tokens")
    scores = _scores(spec, logits, sampling)
    if sampling.num_logprobs is not None:
        reported = logits if spec.logprobs_mode.startswith("raw") else scores
        _check_report(result, spec, top, reported, tokens, sampling.num_logprobs)

    # A kernel that draws as the reference does is shown to be exact by one draw from each row.
    probs, drawing = scores.double().softmax(dim=1), sampling.temperature > 0
    own, upto = (each.gather(1, tokens[:, None])[:, 0] for each in (probs, probs.cumsum(dim=1)))
    miss = torch.maximum(sampling.uniform - upto, upto - own - sampling.uniform)[drawing].max()
    if miss <= _ROUNDING:
        result.measure(max(miss.item(), 0), _ROUNDING)
        return
    for row in drawing.nonzero()[:, 0].tolist():
        _check_histogram(trial, result, kernel, logits[row], sampling, row, probs[row])


def _check_histogram(
    trial: Trial,
    result: Result,
    kernel: Sampler,
    logits: Tensor,
    sampling: Sampling,
    row: int,
    probs: Tensor,
) -> None:
    """Kolmogorov-Smirnov, with the tokens in order of id and in order of probability."""
    size, counts = min(128, trial.platform.max_num_seqs), torch.zeros_like(probs)
    batch = trial.upload(logits.repeat(size, 1))
    same = _take(trial, dataclasses.replace(sampling, num_logprobs=None), [row] * size)
    while counts.sum() * len(probs) < _LOGITS_DRAWN_FROM:
        same.uniform.copy_(torch.rand(size))
        counts += kernel(batch, same).token_ids.cpu().bincount(minlength=len(probs))
    require(not counts[probs == 0].any(), "it drew a token that is forbidden or filtered out")
    excess = counts / counts.sum() - probs
    gap = torch.stack([excess, excess[probs.argsort()]]).cumsum(dim=1).abs().max()
    result.measure(gap.item(), math.sqrt(math.log(4 / _FALSE_ALARMS) / (2 * counts.sum())))


def _check_report(
    result: Result,
    spec: SamplerSpec,
    found: TopLogprobs | None,
    scores: Tensor,
    tokens: Tensor,
    count: int,
) -> None:
    """Tokens that tie may come in any order, so the ids are judged by their values."""
    assert found is not None, "it reported no log-probabilities"
    ids, values, ranks = (tensor.cpu() for tensor in found)
    expected = Sampler(spec, HOST).report(scores, tokens, count)
    require(torch.equal(ids[:, 0].long(), tokens), "the report starts with another token")
    require(ids[:, 1:].sort().values.diff().all(), "the report names a token twice")
    named, likeliest = (scores.gather(1, each.long()) for each in (ids, expected.token_ids))
    require(torch.allclose(named, likeliest, atol=_ROUNDING), "it reports the wrong tokens")
    require(torch.equal(ranks, expected.ranks), "it reports the wrong ranks")
    gap = (values - expected.values).where(values != expected.values, 0).abs().max()
    result.measure(gap.nan_to_num(torch.inf, torch.inf).item(), _ROUNDING)
