"""Log-probabilities, as results hold them."""

import msgspec


class Logprob(msgspec.Struct, gc=False):
    """Untracked, since hundreds in each step would set off collections that stall the engine."""

    logprob: float
    rank: int | None = None
    """Among the whole vocabulary, from 1."""
    decoded_token: str | None = None


TokenLogprobs = dict[int, Logprob]
"""For one position, by token id. The token that stands there comes first."""
