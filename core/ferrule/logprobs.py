"""Log-probabilities, as results hold them."""

from dataclasses import dataclass


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    """Among the whole vocabulary, from 1."""
    decoded_token: str | None = None


TokenLogprobs = dict[int, Logprob]
"""For one position, by token id. The token that stands there comes first."""
