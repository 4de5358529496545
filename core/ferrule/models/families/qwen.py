"""Qwen2, Qwen2.5 and Qwen3."""

from ferrule.checks import Positive
from ferrule.models.families.dense import Dense, LayerTypes, windows_of


class Qwen2(Dense, kw_only=True):
    """Qwen2 and 2.5."""

    num_key_value_heads: Positive | None = 32
    use_sliding_window: bool = False
    sliding_window: Positive | None = 4096
    max_window_layers: int = 28
    layer_types: LayerTypes = None

    def features(self) -> set[str]:
        return {"qkv_bias"}

    def windows(self) -> list[int | None]:
        window = self.sliding_window if self.use_sliding_window else None
        layers = range(self.num_hidden_layers)
        by_depth = [window if index >= self.max_window_layers else None for index in layers]
        return windows_of(self.layer_types, window) or by_depth


class Qwen3(Qwen2, kw_only=True):
    """Qwen3, dense."""

    head_dim: Positive | None = 128
    attention_bias: bool = False

    def features(self) -> set[str]:
        return {"qk_norm", "qkv_bias", "out_bias"} if self.attention_bias else {"qk_norm"}
