import dataclasses

import pytest
import torch

from ferrule.backend import Adjustments, Filters, Sampler, SamplerSpec, Sampling
from ferrule_gpu.sampler import GpuSampler
from tests.gpu import rig

VOCAB = 151_936 if rig.ON_GPU else 4500
# temperature, min_p, top_k, top_p
SETTINGS = [
    (0, 0, VOCAB, 1),
    (1, 0, VOCAB, 1),
    (0.6, 0, 50, 0.9),
    (1, 0, 1, 1),
    (1, 0, 3000, 1),
    (1.5, 0, VOCAB, 0.95),
    (1, 0, VOCAB, 1e-6),
    (0.8, 0.05, VOCAB, 1),
    (1, 1, VOCAB, 1),
    (2, 0.01, 200, 0.5),
] * (20 if rig.ON_GPU else 1)
ROWS = len(SETTINGS)


def samplers(mode="raw_logprobs"):
    spec = SamplerSpec(dtype=torch.bfloat16, vocab_size=VOCAB, logprobs_mode=mode)
    return GpuSampler(spec, rig.platform()), Sampler(spec, rig.platform())


def sampling(filtered=True, **more):
    temperature, min_p, top_k, top_p = torch.tensor(SETTINGS, device=rig.DEVICE).T.contiguous()
    filters = Filters(min_p, top_k.int(), top_p) if filtered else None
    return Sampling(temperature, torch.rand(ROWS, device=rig.DEVICE), filters, **more)


def adjustments():
    rows = torch.randint(3, (ROWS,), dtype=torch.int32, device=rig.DEVICE)
    penalties = (torch.rand(ROWS, device=rig.DEVICE) + 0.5 for _ in range(3))
    bias, in_prompt, counts = rig.random(3, 3, VOCAB).float()
    bias = bias.masked_fill(bias < -1, -torch.inf)
    return Adjustments(rows, *penalties, bias, in_prompt > 0, counts.relu().int())


@pytest.mark.parametrize("spread", [0.05, 1, 5])
@pytest.mark.parametrize(("filtered", "adjusted"), [(False, False), (True, False), (True, True)])
def test_the_token_is_where_the_reference_distribution_puts_it(spread, filtered, adjusted):
    kernel, reference = samplers()
    logits = rig.random(ROWS, VOCAB, std=spread)
    given = sampling(filtered, adjustments=adjustments() if adjusted else None)
    tokens = kernel(logits, given).token_ids.long()[:, None]

    scores = logits.double()
    scores = reference.adjust(scores, given.adjustments) if adjusted else scores
    greedy = given.temperature == 0
    assert torch.equal(tokens[greedy, 0], scores[greedy].argmax(dim=1))
    scores = scores / given.temperature.masked_fill(greedy, 1)[:, None]
    probs = (reference.filter(scores, given.filters) if filtered else scores).softmax(dim=1)
    own, upto = probs.gather(1, tokens)[:, 0], probs.cumsum(dim=1).gather(1, tokens)[:, 0]
    assert (own > 0).all()
    assert ((upto - own - 1e-4 <= given.uniform) & (given.uniform <= upto + 1e-4))[~greedy].all()


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_the_ends_of_the_random_range_give_allowed_tokens(uniform):
    logits = torch.full((ROWS, VOCAB), -torch.inf, device=rig.DEVICE)
    logits[:, 200:1000:7] = 1.0
    given = sampling(filtered=False)
    given.uniform.fill_(uniform)
    for sampler in samplers():
        assert set(sampler(logits, given).token_ids.tolist()) <= {200, 998}


@pytest.mark.parametrize("poison", [torch.nan, -torch.inf, torch.inf])
def test_garbage_logits_give_no_token(poison):
    logits = rig.random(ROWS, VOCAB)
    logits[::2], logits[1::2, 5] = poison, poison
    for sampler in samplers():
        tokens = sampler(logits, sampling(num_logprobs=2)).token_ids
        assert (tokens[::2] == -1).all()
        assert ((tokens >= -1) & (tokens < VOCAB)).all()


@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits"])
@pytest.mark.parametrize("count", [0, 20, 40])
def test_reports_match_the_reference(mode, count):
    kernel, reference = samplers(mode)
    logits = rig.random(ROWS, VOCAB, std=3)
    logits[:, 3:9] = logits.max()  # ties within a chunk
    tokens, found = kernel(logits, dataclasses.replace(sampling(False), num_logprobs=count))
    expected = reference.report(logits, tokens, count)
    torch.testing.assert_close(found.values, expected.values, atol=1e-4, rtol=0)
    assert torch.equal(found.ranks, expected.ranks)
    named = [logits.gather(1, top.token_ids.long()) for top in (found, expected)]
    assert torch.equal(*named)
    assert all(len(set(ids)) == count for ids in found.token_ids[:, 1:].tolist())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_masks_forbid_what_the_reference_does(dtype):
    ours, reference = samplers()
    logits = rig.random(ROWS, VOCAB).to(dtype)
    masks = torch.randint(-(2**31), 2**31, (ROWS, -(-VOCAB // 32)), device=rig.DEVICE).int()
    assert torch.equal(ours.restrict(logits, masks), reference.restrict(logits, masks))
