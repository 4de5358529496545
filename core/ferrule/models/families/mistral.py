"""Mistral and Ministral."""

from ferrule.checks import Positive
from ferrule.models.families.dense import Dense, LayerTypes, windows_of


class Mistral(Dense, kw_only=True):
    num_key_value_heads: Positive | None = 8
    max_position_embeddings: Positive = 131072
    sliding_window: Positive | None = 4096
    layer_types: LayerTypes = None

    def windows(self) -> list[int | None]:
        listed = windows_of(self.layer_types, self.sliding_window)
        return listed or [self.sliding_window] * self.num_hidden_layers
