"""Rotary position embeddings: from a config to a table of cosines and sines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.checks import Positive, read_record
from ferrule.errors import FerruleError

_AboveZero = Annotated[float, msgspec.Meta(gt=0)]


class RopeSettings(msgspec.Struct, kw_only=True):
    # "dynamic" departs from the default only past max_position_embeddings, its limit here.
    rope_type: Literal["default", "dynamic", "linear", "llama3", "longrope", "su", "yarn"] = (
        "default"
    )
    rope_theta: _AboveZero = 10_000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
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
    alpha: _AboveZero | None = None
    short_factor: tuple[_AboveZero, ...] = ()
    long_factor: tuple[_AboveZero, ...] = ()

    def needs(self, name: str) -> float:
        if (value := getattr(self, name)) is None:
            raise FerruleError(f"rope_type {self.rope_type!r} needs a {name}")
        return value


@dataclass(frozen=True)
class Rope:
    """Turns the first pairs of a head. The rest stay as they are, and all do by default."""

    head_size: int
    frequencies: tuple[float, ...] = ()
    magnitude: float = 1.0
    max_length: int = 0
    """The longest context that the model was made for."""
    beyond: tuple[int, tuple[float, ...]] | None = None
    """An engine whose requests may pass this length uses these frequencies, for all of them."""

    @classmethod
    def of(cls, rope: RopeSettings, head_size: int, length: int) -> Self:
        """Each kind of scaling keeps a share of every frequency, and divides the rest."""
        size = int(head_size * rope.partial_rotary_factor)
        if size % 2 or head_size % 2 or not size:
            raise FerruleError(f"RoPE needs even numbers, but turns {size} of head_dim {head_size}")
        theta = rope.rope_theta
        if rope.rope_type == "dynamic" and rope.alpha:
            theta *= rope.alpha ** (size / max(size - 2, 1))
        frequencies = 1 / theta ** (_floats(range(0, size, 2)) / size)
        trained, magnitude, beyond = rope.original_max_position_embeddings, 1.0, None
        if rope.rope_type == "linear":
            frequencies /= rope.needs("factor")
            length = max(length, int(trained * rope.needs("factor")))
        elif rope.rope_type == "llama3":
            low, high = rope.needs("low_freq_factor"), rope.needs("high_freq_factor")
            kept = _ramp(trained * frequencies / (2 * math.pi), low, high)
            frequencies *= kept + (1 - kept) / rope.needs("factor")
        elif rope.rope_type == "yarn":
            factor, kept = rope.factor or length / trained, _yarn_kept(rope, size)
            frequencies *= kept + (1 - kept) / factor
            magnitude, length = _yarn_magnitude(rope, factor), max(length, int(trained * factor))
        elif rope.rope_type in ("longrope", "su"):
            if not len(rope.short_factor) == len(rope.long_factor) == size // 2:
                raise FerruleError(f"short_factor and long_factor need {size // 2} numbers each")
            beyond = trained, tuple((frequencies / _floats(rope.long_factor)).tolist())
            frequencies /= _floats(rope.short_factor)
            growth = math.log(max(rope.factor or length / trained, 1), max(trained, 2))
            magnitude = rope.attention_factor or math.sqrt(1 + growth)
        return cls(head_size, tuple(frequencies.tolist()), magnitude, length, beyond)

    def order(self, interleaved: bool) -> list[int]:
        """The elements of a head as kernels want them: each pair half a head apart.

        A checkpoint has the pairs first, and either side by side or half their extent apart.
        Reordering queries and keys alike changes no score.
        """
        pairs, elements = len(self.frequencies), list(range(self.head_size))
        turned, rest = elements[: 2 * pairs], elements[2 * pairs :]
        a, b = (turned[::2], turned[1::2]) if interleaved else (turned[:pairs], turned[pairs:])
        return a + rest[::2] + b + rest[1::2] if pairs else elements

    def table(self, length: int, max_model_len: int, device: torch.device) -> Tensor:
        frequencies = self.frequencies
        if self.beyond and max_model_len > self.beyond[0]:
            frequencies = self.beyond[1]
        positions = torch.arange(length, dtype=torch.float32, device=device)
        angles = positions[:, None] * _floats(frequencies).to(device)
        still = (0, self.head_size // 2 - len(frequencies))
        cos, sin = angles.cos() * self.magnitude, angles.sin() * self.magnitude
        return torch.cat([F.pad(cos, still, value=1), F.pad(sin, still)], dim=1)


def read_settings(config: dict[str, Any], length: int) -> RopeSettings:
    """They stand in `rope_parameters` or, in older files, in `rope_scaling` and at the top."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise FerruleError("rope_parameters must be one flat object for all layers")
    outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    trained = "original_max_position_embeddings"
    given = {trained: length}
    for source in outer, {"rope_type": nested.get("type")}, nested, {trained: config.get(trained)}:
        given |= {name: value for name, value in source.items() if value is not None}
    return read_record(RopeSettings, given)


def _floats(numbers: Sequence[float]) -> Tensor:
    """Whatever defaults the user's program has given torch."""
    return torch.tensor(numbers, dtype=torch.float32, device="cpu")


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / (high - low or 1e-3)).clamp(0, 1)


def _yarn_kept(rope: RopeSettings, size: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        wavelength = rope.original_max_position_embeddings / times
        return size / 2 * math.log(wavelength / (2 * math.pi), rope.rope_theta)

    first, last = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return 1 - _ramp(_floats(range(size // 2)), max(first, 0), min(last, size - 1))


def _yarn_magnitude(rope: RopeSettings, factor: float) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
