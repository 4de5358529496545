"""Layers that fold the past into a state of fixed size: Mamba 2 and the gated delta rule."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend.cached import Cached
from ferrule.backend.kernel import Spec
from ferrule.backend.norm import NormSpec
from ferrule.backend.step import Step


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(Spec):
    """Mamba's C, B and x are the queries, keys and values. Adjacent heads share the first two."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    conv_size: int
    conv_bias: bool = False
    delta: bool = False
    """The gated delta rule. Otherwise the layer is Mamba 2's."""
    norm: NormSpec | None = None
    """Over each head of the output, before its gate."""

    float32_weights = frozenset({"log_rate", "time_bias"})

    @property
    def conv_width(self) -> int:
        """The queries, keys and values, with which a row of the input begins."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def in_features(self) -> int:
        """Then come the gates, each head's time step, and for the delta rule its strength."""
        return self.conv_width + self.heads * (self.value_size + 1 + self.delta)

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        per_head = ["log_rate", "time_bias"] + ["skip"] * (not self.delta)
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(per_head, (self.heads,))
        shapes["conv_weight"] = (self.conv_width, self.conv_size)
        if self.conv_bias:
            shapes["conv_bias"] = (self.conv_width,)
        if self.norm:
            shapes["norm_weight"] = (self.value_size,)
        return shapes


class Recurrent(Cached[RecurrentSpec]):
    """A request's state is `state_size` numbers, which fill several blocks one after another.

    The first half of its row of `step.block_table` lists the blocks to read, and the second half
    those to write, which are usually the same. At position 0 the state is zero, and is not read.
    No request reads what another writes, but for the padding. `step.slots` means nothing.
    """

    blocks: Tensor
    """float32 [blocks, numbers in each], set by the core. Attention may use others of them."""

    conv_weight: Tensor
    conv_bias: Tensor | None = None
    log_rate: Tensor
    time_bias: Tensor
    skip: Tensor
    norm_weight: Tensor

    @property
    def state_size(self) -> int:
        """A matrix for each head, and then the convolution's last inputs."""
        spec = self.spec
        return spec.heads * spec.key_size * spec.value_size + (spec.conv_size - 1) * spec.conv_width

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """[tokens, in_features] to [tokens, heads * value_size]."""
        spec, host = self.spec, step.host
        out = x.new_empty(len(x), spec.heads * spec.value_size)
        sources, targets = step.block_table.chunk(2, dim=1)
        for i, (first, end) in enumerate(
            zip(host.query_starts, host.query_starts[1:], strict=False)
        ):
            state = self.blocks[sources[i]]
            if host.positions[first] == 0:
                state.zero_()
            out[first:end] = self.advance(x[first:end].float(), state.view(-1)[: self.state_size])
            self.blocks[targets[i]] = state
        return out

    def advance(self, x: Tensor, state: Tensor) -> Tensor:
        """One request's tokens, in float32. The state is updated in place."""
        spec, size = self.spec, self.spec.heads * self.spec.value_size
        matrices, history = state.tensor_split([size * spec.key_size])
        mixed, gate, rest = x.tensor_split([spec.conv_width, spec.conv_width + size], dim=1)
        mixed = self.convolve(mixed, history.view(-1, spec.conv_width))
        qk = mixed[:, :-size].unflatten(1, (-1, spec.key_size))
        q, k = qk.repeat_interleave(spec.heads // spec.key_heads, dim=1).chunk(2, dim=1)
        v = mixed[:, -size:].unflatten(1, (spec.heads, -1))
        time = F.softplus(rest[:, : spec.heads] + self.time_bias)
        decay = (-self.log_rate.exp() * time).exp()
        matrices = matrices.view(spec.heads, spec.key_size, spec.value_size)
        if spec.delta:
            q, k = (u * (u.square().sum(dim=2, keepdim=True) + 1e-6).rsqrt() for u in (q, k))
            strength = rest[:, spec.heads :].sigmoid()
            y = self.scan(q * spec.key_size**-0.5, k, v, decay, strength, matrices)
        else:
            y = self.scan(q, k, v, decay, time, matrices) + self.skip[:, None] * v
        if spec.norm:
            y = F.rms_norm(y, [spec.value_size], self.norm_weight.float(), spec.norm.eps)
        return y.flatten(1) * F.silu(gate)

    def convolve(self, x: Tensor, history: Tensor) -> Tensor:
        """Causal and channel by channel, then SiLU."""
        joined = torch.cat([history, x])
        history.copy_(joined[len(x) :])
        y = (joined.unfold(0, self.spec.conv_size, 1) * self.conv_weight).sum(dim=2)
        return F.silu(y if self.conv_bias is None else y + self.conv_bias)

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, matrices: Tensor
    ) -> Tensor:
        """Each token fades the matrices, writes its value under its key, and reads its query."""
        y = torch.empty_like(v)
        for t in range(len(v)):
            matrices *= decay[t, :, None, None]
            key, value = k[t, :, None], v[t, :, None]
            news = value - key @ matrices if self.spec.delta else value
            matrices.baddbmm_(key.mT, strength[t, :, None, None] * news)
            y[t] = (q[t, :, None] @ matrices)[:, 0]
        return y
