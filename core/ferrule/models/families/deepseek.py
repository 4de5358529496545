"""DeepSeek V2 and V3 (with R1): latent attention, and shared experts beside routed ones."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from ferrule.backend import LatentAttention, LatentSpec, NormSpec
from ferrule.checks import Count, Positive
from ferrule.models.blocks import Block, Latent
from ferrule.models.families.dense import Dense, each_head, path
from ferrule.models.families.sparse import ExpertCount, groups_of, mixture
from ferrule.models.operation import Operation, Source
from ferrule.models.rope import Rope, read_settings


class Deepseek(Dense, kw_only=True):
    q_lora_rank: Positive | None = 1536
    kv_lora_rank: Positive = 512
    qk_nope_head_dim: Positive = 128
    qk_rope_head_dim: Positive = 64
    v_head_dim: Positive = 128
    n_routed_experts: ExpertCount
    num_experts_per_tok: Positive
    moe_intermediate_size: Positive
    n_shared_experts: Count | None
    first_k_dense_replace: Count
    n_group: Positive | None = None
    topk_group: Positive | None = None
    routed_scaling_factor: float = 1.0

    fixed: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "moe_layer_freq": (1,),
        "llama_4_scaling": (),
    }

    def routing(self) -> dict[str, Any]:
        raise NotImplementedError

    def rope(self, layer: int) -> Rope:
        return self.rope_of(self.settings, self.qk_rope_head_dim)

    def mixer(self, layer: int) -> Block:
        heads, latent, key_size = self.num_attention_heads, self.kv_lora_rank, self.qk_nope_head_dim
        size, order = key_size + self.qk_rope_head_dim, self.head_order(layer)
        head = [*range(key_size), *(key_size + i for i in order)]
        q_rows, q_up = each_head(range(0, heads * size, size), head), None
        if rank := self.q_lora_rank:
            module, norm = (path(layer, f"self_attn.q_{x}") for x in ("b_proj", "a_layernorm"))
            q_up = self.linear(rank, heads * size, [module], norm=norm, rows=q_rows)
            q_up.spec = dataclasses.replace(q_up.spec, norm=self._inner_norm(rank))  # type: ignore[call-arg]
            q_rows = list(range(rank))
        first = len(q_rows)
        rows = [*q_rows, *range(first, first + latent), *(first + latent + i for i in order)]
        modules = f"self_attn.{'q_a' if rank else 'q'}_proj", "self_attn.kv_a_proj_with_mqa"
        spec = LatentSpec(
            dtype=self.dtype,
            heads=heads,
            latent_size=latent,
            key_size=key_size,
            rope_size=self.qk_rope_head_dim,
            value_size=self.v_head_dim,
            scale=size**-0.5 * self._sharpening() ** 2,
            norm=self._inner_norm(latent),
        )
        sources = {
            "norm_weight": self.gain(path(layer, "self_attn.kv_a_layernorm")),
            "up": Source((path(layer, "self_attn.kv_b_proj.weight"),)),
        }
        return Latent(
            self.mixer_input(
                layer, len(rows), modules, rows=rows, heights=(first, len(rows) - first)
            ),
            q_up,
            Operation(LatentAttention, spec, sources, self.rope(layer)),
            self.attention_output(layer, self.v_head_dim),
            len(rows) - first,
        )

    def mlp(self, layer: int) -> Block:
        if layer < self.first_k_dense_replace:
            return super().mlp(layer)
        sizes = self.n_routed_experts, self.num_experts_per_tok, self.moe_intermediate_size
        shared, scale = (self.n_shared_experts or 0) * sizes[2], self.routed_scaling_factor
        return mixture(self, layer, sizes, shared=shared, scale=scale, **self.routing())

    def _inner_norm(self, width: int) -> NormSpec:
        return dataclasses.replace(self.norm(width), eps=1e-6)  # whatever rms_norm_eps says

    def _sharpening(self) -> float:
        rope = read_settings(self.settings, self.max_position_embeddings)
        if rope.rope_type == "default" or not rope.mscale_all_dim:
            return 1
        return 1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.needs("factor"), 1))


class DeepseekV2(Deepseek, kw_only=True):
    """DeepSeek-V2 and V2-Lite."""

    max_position_embeddings: Positive = 2048
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"

    fixed = {**Deepseek.fixed, "scoring_func": ("softmax",), "norm_topk_prob": (False,)}

    def features(self) -> set[str]:
        return {"interleaved"}

    def routing(self) -> dict[str, Any]:
        groups = groups_of(self.n_group, self.topk_group, best=1)
        return {"groups": None if self.topk_method == "greedy" else groups}


class DeepseekV3(Deepseek, kw_only=True):
    """DeepSeek-V3 and R1."""

    max_position_embeddings: Positive = 4096
    n_group: Positive | None = 8
    topk_group: Positive | None = 4
    routed_scaling_factor: float = 2.5
    norm_topk_prob: bool = True
    rope_interleave: bool = True

    fixed = {**Deepseek.fixed, "scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}

    def features(self) -> set[str]:
        return {"interleaved"} if self.rope_interleave else set()

    def routing(self) -> dict[str, Any]:
        return corrected_routing(self.n_group, self.topk_group, self.norm_topk_prob)


def corrected_routing(groups: int | None, kept: int | None, renormalise: bool) -> dict[str, Any]:
    """V3's, which other families have taken up."""
    features = {"groups": groups_of(groups, kept, best=2), "renormalise": renormalise}
    return {"sigmoid": True, "correction": True, **features}
