"""Llama 2 and 3, and the models that share their layout, such as SmolLM2."""

from ferrule.checks import Positive
from ferrule.models.families.dense import Dense


class Llama(Dense, kw_only=True):
    """Llama 2 and 3, SmolLM2."""

    max_position_embeddings: Positive = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def features(self) -> set[str]:
        attention = {"qkv_bias", "out_bias"} if self.attention_bias else set()
        return attention | ({"mlp_bias"} if self.mlp_bias else set())
