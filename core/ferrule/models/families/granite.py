"""Granite, GraniteMoE and the hybrid with Mamba 2: Llama with four multipliers."""

import dataclasses
import math
from typing import Literal

from ferrule.backend import AttentionSpec, EmbeddingSpec, Recurrent, RecurrentSpec
from ferrule.checks import Count, Positive
from ferrule.errors import FerruleError
from ferrule.models.blocks import Block, Recurrence
from ferrule.models.decoder import Decoder
from ferrule.models.families.dense import Names, path
from ferrule.models.families.llama import Llama
from ferrule.models.families.sparse import ExpertCount, MixtureNames, add_shared, either, mixture
from ferrule.models.operation import Operation, Source
from ferrule.models.rope import Rope

_MIXTURE = MixtureNames(router=("block_sparse_moe.router.layer", "block_sparse_moe.router"))
_EXPERTS = {
    "gate_up": ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    "down": ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
}


class Granite(Llama, kw_only=True):
    """Granite 3."""

    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    @property
    def residual_scale(self) -> float:
        return self.residual_multiplier

    def decoder(self) -> Decoder:
        """The last norm divides the logits, since the head's weight may be the embedding's."""
        decoder = super().decoder()
        gain = Source(("model.norm.weight",), lambda x: x / self.logits_scaling)
        decoder.norm.sources = {"weight": gain}
        return decoder

    def embedding_spec(self) -> EmbeddingSpec:
        return dataclasses.replace(super().embedding_spec(), scale=self.embedding_multiplier)

    def attention_spec(self, layer: int) -> AttentionSpec:
        return dataclasses.replace(super().attention_spec(layer), scale=self.attention_multiplier)


class GraniteMoe(Granite, kw_only=True):
    """GraniteMoE."""

    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Count = 0

    names = Names(gate_up=("shared_mlp.input_linear",), down="shared_mlp.output_linear")

    def mlp(self, layer: int) -> Block:
        shared = self.shared_intermediate_size
        if not self.num_local_experts:
            return self.dense_mlp(layer, shared)
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        stacked = {role: either(layer, names) for role, names in _EXPERTS.items()}
        block = mixture(self, layer, sizes, _MIXTURE, stacked=stacked, renormalise=True)
        if shared:
            add_shared(self, layer, block, shared, list(self.names.gate_up), self.names.down)
        return block


class GraniteHybrid(GraniteMoe, kw_only=True):
    """Granite 4."""

    shared_intermediate_size: Count = 1024
    position_embedding_type: Literal["rope", "nope"] | None = None
    layer_types: (
        list[Literal["attention", "full_attention", "mamba", "linear_attention"]] | None
    ) = None
    mamba_n_heads: Positive = 128
    mamba_n_groups: Positive = 1
    mamba_d_state: Positive = 256
    mamba_d_conv: Positive = 4
    mamba_expand: Positive = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False

    aliases = {"layers_block_type": "layer_types"}
    fixed = {
        "normalization_function": ("rmsnorm",),
        "time_step_limit": ([0, math.inf], [0, {"__float__": "Infinity"}]),
    }

    def rope(self, layer: int) -> Rope:
        turns = self.position_embedding_type == "rope"
        return super().rope(layer) if turns else Rope(self.head_size)

    def mixer(self, layer: int) -> Block:
        if self.layer_types and self.layer_types[layer] in ("attention", "full_attention"):
            return super().mixer(layer)
        heads, inner = self.mamba_n_heads, self.mamba_expand * self.hidden_size
        if inner % heads or heads % self.mamba_n_groups:
            raise FerruleError(f"mamba_n_groups must divide mamba_n_heads, and that {inner}")
        spec = RecurrentSpec(
            dtype=self.dtype,
            heads=heads,
            key_heads=self.mamba_n_groups,
            key_size=self.mamba_d_state,
            value_size=inner // heads,
            conv_size=self.mamba_d_conv,
            conv_bias=self.mamba_conv_bias,
        )
        # The checkpoint has the gates, then values, keys and queries, then the time steps.
        middle = (inner + spec.conv_width) // 2
        qkv = [*range(middle, spec.conv_width), *range(inner, middle), *range(inner)]
        rows = [*(inner + i for i in qkv), *range(inner), *range(spec.in_features)[-heads:]]
        saved = {"log_rate": "A_log", "time_bias": "dt_bias", "skip": "D"}
        sources = {role: Source((path(layer, f"mamba.{name}"),)) for role, name in saved.items()}
        for kind in "weight", "bias":
            name = path(layer, f"mamba.conv1d.{kind}")
            sources[f"conv_{kind}"] = Source((name,), lambda x: x[qkv])
        bias, norm = self.mamba_proj_bias, path(layer, "mamba.norm")
        return Recurrence(
            self.mixer_input(layer, len(rows), ["mamba.in_proj"], rows=rows, bias=bias),
            Operation(Recurrent, spec, sources),
            self.output(layer, inner, "mamba.out_proj", norm=norm, bias=bias),
        )
