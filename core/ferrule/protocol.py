"""What the frontend, the engine and the worker say to each other, as plain typed data."""

import bisect
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ferrule.sampling_params import SamplingParams

Ints = NDArray[np.int32]
FinishReason = Literal["stop", "length", "abort", "error"]
Position = TypeVar("Position", int, Ints)


class Reach(NamedTuple):
    """How far back a token sees: within a sliding window, within its chunk, or all the way."""

    window: int | None = None
    chunk: int | None = None

    def oldest(self, position: Position) -> Position:
        if self.window:
            return (position - self.window + 1) * (position >= self.window)
        return position - position % self.chunk if self.chunk else position * 0


class CacheGroup(Struct, frozen=True):
    """Layers that remember the same stretch of a request, and so take blocks together.

    They take an entry at a time: for `block_size` tokens, or for one recurrent state. A block has
    room for only so many layers, so an entry has `depth` blocks in each of several lanes.
    """

    reach: Reach = Reach()
    recurrent: bool = False
    lanes: int = 1
    depth: int = 1

    @property
    def width(self) -> int:
        return self.lanes * self.depth

    def most_blocks(self, length: int, block_size: int, step_tokens: int) -> int:
        """That a request holds at one time, on its way to this length."""
        if self.recurrent:
            return 2 * self.width  # a step may read a checkpoint, and write a state of its own
        span = self.reach.window or self.reach.chunk or length
        # A stretch that begins within a block takes one more, and blocks go back one late.
        return self.width * min(
            -(-length // block_size), -(-(span + step_tokens) // block_size) + 2
        )


def longest_request(
    groups: Sequence[CacheGroup], num_blocks: int, block_size: int, step_tokens: int, limit: int
) -> int:
    """That so many blocks can serve, up to a limit."""

    def need(length: int) -> int:
        return sum(group.most_blocks(length, block_size, step_tokens) for group in groups)

    return bisect.bisect_right(range(1, limit + 1), num_blocks, key=need)


class Limits(Struct, frozen=True):
    """The sizes that a worker settled on as it started."""

    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int
    """The blocks that requests may use are numbered from 0. Padding has its own, after them."""
    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    max_loras: int = 0

    @property
    def keeps_every_token(self) -> bool:
        """Whether the first group has a slot for each token of a request."""
        return self.groups[0] == CacheGroup()


class Grammar:
    """In llguidance's syntax. Only the source travels between processes."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.matcher: Any = None
        """Set before the engine has the request. It is shared, so the request follows a copy."""


class Adapter(Struct):
    """A LoRA adapter's files, as they were when it was asked for."""

    folder: str
    stamp: str
    version: int
    weights: Any = None
    """Like the next, set before the engine has the request."""
    digest: bytes = b""
    """Of the weights."""

    @property
    def key(self) -> tuple[str, str, int]:
        return self.folder, self.stamp, self.version


class Thinking(Struct, frozen=True):
    """The thought that may come before an answer. A grammar binds only what follows it."""

    start_id: int
    end_id: int
    gap_ids: tuple[int, ...]
    """The line breaks that a model likes to put around a thought."""
    is_open: bool = False
    """The prompt has begun the thought. Otherwise the first token may."""
    budget: int | None = None


class Request(Struct, frozen=True):
    """One sequence to generate, already checked."""

    id: int
    prompt: Ints
    params: SamplingParams
    seed: int
    max_length: int
    """Of the prompt and the output together."""
    eos_token_ids: frozenset[int] = frozenset()
    bad_words: tuple[tuple[int, ...], ...] = ()
    priority: int = 0
    cache_salt: str | None = None
    grammar: Grammar | None = None
    thinking: Thinking | None = None
    adapter: Adapter | None = None

    @property
    def ending_token_ids(self) -> frozenset[int]:
        """The tokens that `min_tokens` holds back."""
        return self.eos_token_ids.union(self.params.stop_token_ids or ())

    def scores_prompt(self, num_known: int) -> bool:
        """Whether the prompt's log-probabilities are still owed, with this many tokens known."""
        return self.params.prompt_logprobs is not None and num_known == len(self.prompt)


class Admission(Struct, frozen=True):
    """A request takes a row of the batch, for the first time or after it was preempted."""

    row: int
    request: Request
    token_ids: Ints
    """The prompt, and the output so far."""
    slot: int = -1
    """Of its adapter."""


class Grant(NamedTuple):
    """The blocks of a row's entries from `first` on.

    A recurrent group has two: the state that the next step reads, and that which it writes.
    """

    row: int
    group: int
    first: int
    blocks: list[int]


class StepPlan(Struct, frozen=True):
    """Row `rows[i]` has `starts[i]` tokens computed, and computes `counts[i]` more."""

    rows: Ints
    starts: Ints
    counts: Ints
    num_decodes: int
    """This many rows come first, and each continues from the token that it sampled last."""
    admitted: list[Admission]
    grants: list[Grant]


class Logprobs(Struct, frozen=True):
    """A row for each position: first the token that stands there, then the likeliest ones."""

    token_ids: Ints
    values: NDArray[np.float32]
    ranks: Ints
    """Of the token that stands there, counted from 1."""

    def select(self, rows: NDArray[np.intp]) -> Self:
        return type(self)(self.token_ids[rows], self.values[rows], self.ranks[rows])


class StepResult(Struct, frozen=True):
    """In the order of the plan. The token of a row that is still within its prompt is void."""

    token_ids: Ints
    logprobs: Logprobs | None = None
    prompt_logprobs: dict[int, tuple[int, Logprobs]] = {}
    """By request id: the first prompt position that the step scored, and the scores."""
    errors: dict[int, "Finish"] = {}
    """By request id: why it cannot go on."""
    routes: dict[int, tuple[int, Ints]] = {}
    """By request id: a position, and the [tokens, layers, top_k] experts chosen from there on."""


class Finish(Struct, frozen=True):
    reason: FinishReason
    detail: int | str | None = None
    """The stop token, stop string or error message."""
    field: str | None = None
    """The parameter by which a request has brought an error on itself."""


class EngineOutput(Struct, frozen=True):
    """What one step did for the requests that are still wanted. Dictionaries go by request id."""

    request_ids: list[int]
    token_ids: list[int]
    logprobs: Logprobs | None
    prompt_logprobs: dict[int, tuple[int, Logprobs]]
    num_cached_tokens: dict[int, int]
    """Of the requests that the step admitted."""
    finished: dict[int, Finish]
    launched_at: float
    """By `time.monotonic`, which all of a host's processes share."""
    routes: dict[int, tuple[int, Ints]] = {}


class Load(Struct, frozen=True):
    num_running: int = 0
    num_waiting: int = 0
    cache_usage: float = 0.0
    """The share of the blocks that requests hold."""
    num_preemptions: int = 0
    """Since the start."""
