"""Caches of one byte an element. test_attention.py takes one through every kind of step."""

import pytest
import torch
import triton
import triton.language as tl

from ferrule.backend.formats import decode, encode
from ferrule_gpu.attention import GpuAttention
from ferrule_gpu.kernels.cache_codes import narrow, widen
from tests.gpu import rig

DTYPES = {"fp8": torch.uint8, "int8": torch.int8}


@triton.jit
def there_and_back(source, cache, back, count: tl.constexpr):
    i = tl.arange(0, count)
    codes = narrow(tl.load(source + i), 0.25, cache)
    tl.store(cache + i, codes)
    tl.store(back + i, widen(codes))


@pytest.mark.parametrize("codes", DTYPES)
def test_every_code_and_every_tie_is_converted_as_the_contract_does(codes):
    every = torch.arange(256, dtype=torch.uint8).view(DTYPES[codes])
    values = decode(every, codes).sort().values
    values[0], values[-1] = values[0] * 1.01, torch.inf
    ties = (values + values.roll(1)) / 2
    x = torch.cat([values, ties, *(ties.nextafter(ties * by) for by in (0, 2))]).nan_to_num(1e-20)
    found = torch.empty(len(x), dtype=DTYPES[codes], device=rig.DEVICE)
    back = torch.empty(len(x), device=rig.DEVICE)
    there_and_back[(1,)](x.to(rig.DEVICE) / 4, found, back, len(x))
    expected = decode(encode(x, codes), codes)
    assert torch.equal(decode(found.cpu(), codes), expected)
    assert torch.equal(back.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("codes", "largest"), [("fp8", 448), ("int8", 127)])
def test_new_scales_apply_and_what_exceeds_them_saturates(codes, largest, dtype):
    """A channel's range ends between a quarter of its deviation and four times it."""
    spec = rig.attention_spec(4, 2, 64, dtype=dtype, cache_codes=codes)
    pair = rig.AttentionPair(spec, rig.platform("native" if rig.ON_GPU else "sm_90"), 1024)
    scales = 4 ** torch.empty(2, 2, 64, device=rig.DEVICE).uniform_(-1, 1) / largest
    for layer in pair.kernel, pair.reference:
        layer.load({"cache_scales": scales})
    errors = [pair.error({"a": 20, "b": 1}), pair.error({"a": 1, "b": 1}, decode=True)]
    assert isinstance(pair.kernel, GpuAttention)
    assert pair.kernel.cache[0].dtype == DTYPES[codes]
    assert max(errors) < 1.5 * rig.TOLERANCE[dtype]
