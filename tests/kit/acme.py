"""A plugin with one kernel of each kind, which is right unless it is given a fault."""

import dataclasses

import torch
import torch.nn.functional as F

from ferrule.backend import (
    AttentionBackend,
    Communicator,
    Graph,
    GraphBackend,
    Linear,
    Norm,
    Sampler,
)
from tests.support.graphs import GraphPlatform
from tests.support.plugins import CpuPlatform
from tests.support.static import StaticAttention


class AcmeAttention(AttentionBackend):
    """Its cache is laid out by head, and its graphs are given the lengths before each replay."""

    handles = frozenset({"qk_norm", "window"})
    block_size = 48
    capturable = True

    def allocate(self, num_blocks):
        shape = (2, self.spec.kv_heads, num_blocks, self.block_size, self.spec.head_size)
        return (torch.zeros(shape, dtype=self.spec.dtype),)

    def rotate(self, q, k, positions):
        if self.platform.fault == "RoPE pairs neighbours":
            q, k = (torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1) for x in (q, k))
        return super().rotate(q, k, positions)

    def write(self, k, v, slots):
        spare = -len(slots) % 4  # it works on tiles of four rows
        rows = F.pad(torch.stack([k, v]).transpose(1, 2), (0, 0, 0, spare))
        end = None if self.platform.fault == "a padding row writes" else len(slots)
        self.cache[0].flatten(2, 3)[:, :, F.pad(slots, (0, spare))[:end]] = rows[:, :, :end]

    def attend(self, q, step):
        fault, outputs = self.platform.fault, []
        window = (self.spec.window or 2**30) + (fault == "the window is one too wide")
        chunks = q.tensor_split(step.host.query_starts[1:-1].tolist())
        for queries, blocks, n in zip(chunks, step.block_table, step.host.lengths, strict=True):
            end = None if fault == "unwritten slots are read" else n
            k, v = self.cache[0][:, :, blocks[: -(-n // self.block_size)]].flatten(2, 3)[:, :, :end]
            if fault != "blocks behind the window are read":
                gone = max(0, n - len(queries) - window + 1)
                k[:, :gone] = v[:, :gone] = 0
            age = torch.arange(n - len(queries), n)[:, None] - torch.arange(k.shape[1])
            mask = (age >= -(fault == "the mask is off by one")) & (age < window)
            out = F.scaled_dot_product_attention(
                queries.transpose(0, 1), k, v, mask, scale=self.spec.scale, enable_gqa=True
            )
            outputs.append(out.transpose(0, 1))
        return torch.cat(outputs)


class AcmeGraph(Graph):
    def __init__(self, run, lagging):
        super().__init__(run)
        self._lagging, self._lengths = lagging, None

    def replay(self, step):
        last, self._lengths = self._lengths, step.host.lengths.copy()
        if self._lagging and step.shape.decode and last is not None:
            step.host.lengths[:] = last.clip(max=self._lengths)
        return super().replay(step)


class AcmeGraphs(GraphBackend):
    def __init__(self, fault):
        self._fault = fault

    def capture(self, run, step):
        if self._fault == "no capture succeeds":
            raise RuntimeError("out of streams")
        return AcmeGraph(run, lagging=self._fault == "a graph's lengths are stale")


class AcmeSampler(Sampler):
    """It walks the tokens from the likeliest down, so its draws are not the reference's."""

    def draw(self, scores, uniform):
        if self.platform.fault == "the sampler shuns the tail":
            uniform = uniform * 0.93
        if self.platform.fault == "the sampler ignores its seed":
            uniform = torch.rand_like(uniform)
        ranked, ids = scores.sort(dim=-1, descending=True)
        return ids.gather(1, super().draw(ranked, uniform)[:, None])[:, 0]

    def filter(self, scores, by):
        if self.platform.fault == "top-k keeps one too many":
            by = by._replace(top_k=(by.top_k + 1).clamp(max=self.spec.vocab_size))
        return super().filter(scores, by)


class AcmeLinear(Linear):
    handles = frozenset({"norm", "bias", "swiglu", "residual"})

    @classmethod
    def refuses(cls, spec):
        return "needs whole tiles" if spec.in_features % 128 or spec.out_features % 128 else None

    def matmul(self, x):
        y = super().matmul(x)
        if self.platform.fault == "a ragged tile is dropped" and len(y) > 64:
            y[len(y) // 64 * 64 :] = 0
        return y

    def norm(self, x, weight, spec):
        normed = super().norm(x, weight, spec)
        return x.copy_(normed) if self.platform.fault == "the input is overwritten" else normed


class AcmeNorm(Norm):
    def load(self, weights):
        if self.platform.fault != "a reload is ignored" or "weight" not in vars(self):
            super().load(weights)

    def __call__(self, x):
        if self.platform.fault == "a kernel raises":
            raise RuntimeError("illegal address")
        eps = 1e-6 if self.platform.fault == "eps is fixed" else self.spec.eps
        return F.rms_norm(x, [self.spec.width], self.weight, eps)


class Doubling(Communicator):
    def all_reduce(self, x):
        return x + super().all_reduce(x.clone())


class Acme(CpuPlatform):
    kernels = (AcmeAttention, AcmeSampler, AcmeLinear, AcmeNorm)
    dtypes = (torch.bfloat16,)  # the loosest tolerances

    def __init__(self, fault=None, **attributes):
        super().__init__(fault=fault, **attributes)
        if fault == "a rank counts itself twice":
            self.communicator = Doubling

    def graph_backend(self):
        return AcmeGraphs(self.fault)


class HostReading(StaticAttention):
    """Right when run eagerly, but a recording keeps the positions that it was made with."""

    def attend(self, q, step):
        positions = torch.tensor(step.host.positions.tolist())
        return super().attend(q, dataclasses.replace(step, positions=positions))


def recording(attention):
    return GraphPlatform(kernels=(attention,), dtypes=Acme.dtypes)
