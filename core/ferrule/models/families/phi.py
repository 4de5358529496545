"""Phi-3, with Phi-3.5 and Phi-4: Llama with its projections stacked already."""

from ferrule.checks import Positive
from ferrule.models.families.dense import Dense, Names


class Phi3(Dense, kw_only=True):
    """Phi-3, 3.5 and 4."""

    max_position_embeddings: Positive = 4096
    rms_norm_eps: float = 1e-5
    sliding_window: Positive | None = None

    names = Names(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",))
    rope_defaults = {"partial_rotary_factor": 1.0}
    fixed = dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias"), (False,))

    def windows(self) -> list[int | None]:
        return [self.sliding_window] * self.num_hidden_layers
