"""Rotary position embeddings: from a config to a table of cosines and sines."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ferrule.errors import FerruleError

# "dynamic" departs from the default only past max_position_embeddings, which is its limit here.
_KINDS = ("default", "dynamic", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    magnitude: float
    max_length: int
    """The longest context that the model was made for."""

    @classmethod
    def from_config(cls, config: Any) -> Self:
        settings, length = config.rope_parameters, config.max_position_embeddings
        kind, size = settings.get("rope_type"), config.head_dim
        if kind not in _KINDS:
            raise FerruleError(f"rope_type {kind!r} is not supported: use {', '.join(_KINDS)}")
        if settings.get("partial_rotary_factor", 1) != 1:
            raise FerruleError("partial_rotary_factor is not supported for this family")
        if kind == "default":
            return cls(1 / settings["rope_theta"] ** (torch.arange(0, size, 2) / size), 1, length)
        if kind in ("linear", "yarn"):
            trained = settings.get("original_max_position_embeddings", length)
            length = max(length, int(trained * (settings["factor"] or 1)))
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
        return cls(frequencies, magnitude, length)

    def table(self, length: int, device: torch.device) -> Tensor:
        positions = torch.arange(length, dtype=torch.float32, device=device)
        angles = positions[:, None] * self.frequencies.to(device, torch.float32)
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self.magnitude)
