"""Rotary position embeddings: from a config to a table of cosines and sines."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import msgspec
import torch
from torch import Tensor

from ferrule.checks import Positive, read_record
from ferrule.errors import FerruleError

_AboveZero = Annotated[float, msgspec.Meta(gt=0)]


class _Settings(msgspec.Struct, kw_only=True):
    # "dynamic" departs from the default only past max_position_embeddings, its limit here.
    rope_type: Literal["default", "dynamic", "linear", "llama3", "yarn"] = "default"
    rope_theta: _AboveZero = 10_000.0
    partial_rotary_factor: float = 1.0
    factor: _AboveZero | None = None
    original_max_position_embeddings: Positive
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    beta_fast: _AboveZero = 32.0
    beta_slow: _AboveZero = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def needs(self, name: str) -> float:
        if (value := getattr(self, name)) is None:
            raise FerruleError(f"rope_type {self.rope_type!r} needs a {name}")
        return value


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    magnitude: float
    max_length: int
    """The longest context that the model was made for."""

    @classmethod
    def from_config(cls, config: dict[str, Any], head_size: int, length: int) -> Self:
        """Each kind of scaling keeps a share of every frequency, and divides the rest."""
        rope = _read_settings(config, length)
        frequencies = 1 / rope.rope_theta ** (torch.arange(0, head_size, 2) / head_size)
        if rope.rope_type in ("default", "dynamic"):
            return cls(frequencies, 1, length)
        trained, magnitude = rope.original_max_position_embeddings, 1.0
        if rope.rope_type == "linear":
            factor, kept = rope.needs("factor"), torch.zeros_like(frequencies)
        elif rope.rope_type == "llama3":
            low, high = rope.needs("low_freq_factor"), rope.needs("high_freq_factor")
            turns = trained * frequencies / (2 * math.pi)
            factor, kept = rope.needs("factor"), _ramp(turns, low, high)
        else:
            factor = rope.factor or length / trained
            kept, magnitude = _yarn_kept(rope, head_size), _yarn_magnitude(rope, factor)
        longest = length if rope.rope_type == "llama3" else max(length, int(trained * factor))
        return cls(frequencies * kept + frequencies / factor * (1 - kept), magnitude, longest)

    def table(self, length: int, device: torch.device) -> Tensor:
        positions = torch.arange(length, dtype=torch.float32, device=device)
        angles = positions[:, None] * self.frequencies.to(device, torch.float32)
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self.magnitude)


def _read_settings(config: dict[str, Any], length: int) -> _Settings:
    """They stand in `rope_parameters` or, in older files, in `rope_scaling` and at the top."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise FerruleError("rope_parameters must be one flat object for all layers")
    outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    given = {"original_max_position_embeddings": length}
    for source in outer, {"rope_type": nested.get("type")}, nested:
        given |= {name: value for name, value in source.items() if value is not None}
    settings = read_record(_Settings, given)
    if settings.partial_rotary_factor != 1:
        raise FerruleError("partial_rotary_factor is not supported for this family")
    return settings


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / (high - low or 1e-3)).clamp(0, 1)


def _yarn_kept(rope: _Settings, head_size: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        wavelength = rope.original_max_position_embeddings / times
        return head_size / 2 * math.log(wavelength / (2 * math.pi), rope.rope_theta)

    first, last = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return 1 - _ramp(torch.arange(head_size // 2), max(first, 0), min(last, head_size - 1))


def _yarn_magnitude(rope: _Settings, factor: float) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
