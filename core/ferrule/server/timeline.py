"""What happened to one sample, and when."""

from dataclasses import dataclass

from ferrule.protocol import FinishReason, Request


@dataclass(slots=True)
class Timeline:
    """Moments are by `time.monotonic`. One that has not come is 0."""

    request: Request
    arrived: float
    queued: float
    scheduled: float = 0
    first_token: float = 0
    last_token: float = 0
    ended: float = 0
    reason: FinishReason = "abort"
    num_cached_tokens: int = 0
    num_tokens: int = 0
    """Like `last_token`, it is brought up to date only when a run of steps with tokens ends."""
    run_began: int = 0
    """The step before that run."""

    @property
    def max_tokens(self) -> int:
        return self.request.max_length - len(self.request.prompt)
