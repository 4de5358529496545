"""Mistral, Ministral and Mixtral."""

from ferrule.checks import Positive
from ferrule.models.blocks import Block
from ferrule.models.families.dense import Dense, LayerTypes, windows_of
from ferrule.models.families.sparse import ExpertCount, MixtureNames, mixture

_MIXTRAL = MixtureNames(
    router=("block_sparse_moe.gate", "mlp.gate"),
    experts="block_sparse_moe.experts",
    products=("w1", "w3", "w2"),
)


class Mistral(Dense, kw_only=True):
    """Mistral and Ministral."""

    num_key_value_heads: Positive | None = 8
    max_position_embeddings: Positive = 131072
    sliding_window: Positive | None = 4096
    layer_types: LayerTypes = None

    fixed = {"llama_4_scaling": ()}

    def windows(self) -> list[int | None]:
        listed = windows_of(self.layer_types, self.sliding_window)
        return listed or [self.sliding_window] * self.num_hidden_layers


class Mixtral(Mistral, kw_only=True):
    """Mixtral."""

    rms_norm_eps: float = 1e-5
    sliding_window: Positive | None = None
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Positive = 2

    rope_defaults = {"rope_theta": 1e6}

    def mlp(self, layer: int) -> Block:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return mixture(self, layer, sizes, _MIXTRAL, renormalise=True)
