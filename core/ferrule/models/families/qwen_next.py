"""Qwen3-Next: the gated delta rule in most layers, and gated attention in the rest."""

from typing import Literal

import torch

from ferrule.backend import Recurrent, RecurrentSpec
from ferrule.checks import Count, Positive
from ferrule.errors import FerruleError
from ferrule.models.blocks import Attention, Block, Recurrence
from ferrule.models.families.dense import each_head, path
from ferrule.models.families.qwen_moe import Qwen3Moe
from ferrule.models.operation import Operation, Source


class Qwen3Next(Qwen3Moe, kw_only=True):
    """Qwen3-Next."""

    num_key_value_heads: Positive | None = 2
    head_dim: Positive | None = 256
    shared_expert_intermediate_size: Count = 512
    norm_topk_prob: bool = True
    linear_conv_kernel_dim: Positive = 4
    linear_key_head_dim: Positive = 128
    linear_value_head_dim: Positive = 128
    linear_num_key_heads: Positive = 16
    linear_num_value_heads: Positive = 32
    full_attention_interval: Positive = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None

    rope_defaults = {"partial_rotary_factor": 0.25}

    def features(self) -> set[str]:
        return super().features() | {"norms_from_zero"}

    def windows(self) -> list[int | None]:
        return [None] * self.num_hidden_layers

    def mixer(self, layer: int) -> Block:
        attends = (layer + 1) % self.full_attention_interval == 0
        if self.layer_types:
            attends = self.layer_types[layer] == "full_attention"
        return self._gated_attention(layer) if attends else self._delta(layer)

    def _gated_attention(self, layer: int) -> Block:
        """In the checkpoint, each head's gate follows its query."""
        size, order = self.head_size, self.head_order(layer)
        q, kv = 2 * self.num_attention_heads * size, self.kv_heads * size
        turned = each_head([*range(0, q, 2 * size), *range(q, q + kv, size)], order)
        rows = [*turned, *range(q + kv, q + 2 * kv)]
        gates = each_head(range(size, q, 2 * size), range(size))

        def take(rows: list[int], *heights: int) -> Operation:
            more = {"rows": rows, "heights": heights, "bias": self.attention_bias}
            return self.mixer_input(layer, len(rows), self.names.qkv[: len(heights)], **more)

        return Attention(
            take(rows, q, kv, kv),
            self.attention(layer),
            self.attention_output(layer),
            out_gate=take(gates, q),
        )

    def _delta(self, layer: int) -> Block:
        heads, key_heads = self.linear_num_value_heads, self.linear_num_key_heads
        if heads % key_heads:
            raise FerruleError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        spec = RecurrentSpec(
            dtype=self.dtype,
            heads=heads,
            key_heads=key_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            conv_size=self.linear_conv_kernel_dim,
            delta=True,
            norm=self.norm(self.linear_value_head_dim),
        )
        # The checkpoint's two projections each go key head by key head.
        first, second = torch.arange(spec.in_features).tensor_split([-2 * heads])
        sizes = [spec.key_size] * 2 + [heads // key_heads * spec.value_size] * 2
        strengths, times = second.view(key_heads, 2, -1).unbind(1)
        parts = *first.view(key_heads, -1).split(sizes, dim=1), times, strengths
        rows = torch.cat([part.flatten() for part in parts]).tolist()
        saved = {
            "conv_weight": "conv1d.weight",
            "log_rate": "A_log",
            "time_bias": "dt_bias",
            "norm_weight": "norm.weight",
        }
        sources = {role: Source((path(layer, f"linear_attn.{x}"),)) for role, x in saved.items()}
        modules = "linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"
        return Recurrence(
            self.mixer_input(
                layer, len(rows), modules, rows=rows, heights=(len(first), len(second))
            ),
            Operation(Recurrent, spec, sources),
            self.output(layer, heads * spec.value_size, "linear_attn.out_proj"),
        )
