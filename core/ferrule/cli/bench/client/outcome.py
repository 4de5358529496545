"""Reads a stream of completion or chat events, once it has ended."""

import codecs
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import msgspec

from ferrule.cli.bench.client.connection import Reply

_OUTPUTS = "content", "reasoning", "reasoning_content", "tool_calls", "refusal"


@dataclass(slots=True)
class Outcome:
    """One request. Times are seconds on the clock of `time.perf_counter`."""

    start: float
    end: float
    events: list[float] = field(default_factory=list)
    """When each event with output arrived. One may hold several tokens."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    """Both counts are the server's, and None if it reported no usage."""
    error: str | None = None
    """Why it failed. This may quote the server, control characters included."""


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    def has_output(self, is_first: bool) -> bool:
        """A token may have no text, but an event that only opens or closes an answer has none."""
        delta = self.delta or {}
        if self.text or any(map(delta.get, _OUTPUTS)):
            return True
        return is_first if self.finish_reason else not delta.get("role")


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


def read(reply: Reply) -> Outcome:
    outcome = Outcome(reply.start, reply.end)
    if reply.status == 200:
        # What the server says is a better cause than the broken connection that follows it.
        outcome.error = _follow(reply, outcome)
    outcome.error = outcome.error or failure(reply)
    return outcome


def failure(reply: Reply) -> str | None:
    """What went wrong in HTTP's own terms."""
    if reply.status in (0, 200):
        return reply.error
    hint = " (is OPENAI_API_KEY right?)" if reply.status == 401 else ""
    return f"HTTP {reply.status}: {_message(b''.join(reply.pieces))}{hint}"


def _follow(reply: Reply, outcome: Outcome) -> str | None:
    """Fills in the outcome, and returns what was wrong with the stream."""
    finished = False
    for time, kind, data in _events(reply):
        if kind == b"error":
            return f"the stream reported an error: {_message(data)}"
        if data == b"[DONE]":
            finished = True
            break
        try:
            chunk = _decode(data)
        except (msgspec.DecodeError, ValueError):
            return reply.error or f"an event is not a completion chunk: {_message(data)}"
        if chunk.error or chunk.object == "error":
            return f"the stream reported an error: {_message(data)}"
        if usage := chunk.usage:
            outcome.input_tokens = usage.prompt_tokens
            outcome.output_tokens = usage.completion_tokens
        choices = chunk.choices or []
        if any(choice.has_output(not outcome.events) for choice in choices):
            outcome.events.append(time)
        for reason in (choice.finish_reason for choice in choices if choice.finish_reason):
            if reason in ("abort", "error"):
                return f"the answer ended with finish_reason {reason!r}"
            finished = True
    if reply.error:
        return reply.error
    if not outcome.events:
        return f"the reply streamed no output: {_message(b''.join(reply.pieces))}"
    return None if finished else "the stream ended with neither a finish_reason nor [DONE]"


def _events(reply: Reply) -> Iterator[tuple[float, bytes, bytes]]:
    """Of each server-sent event: when its last line of data was whole, its type, and the data."""
    ends = list(accumulate(map(len, reply.pieces)))
    position, time, kind, data = 0, 0.0, b"", []
    for line in [*b"".join(reply.pieces).splitlines(keepends=True), b""]:
        position += len(line)
        name, colon, value = line.removeprefix(codecs.BOM_UTF8).strip().partition(b":")
        if name == b"data":
            time = reply.times[bisect_left(ends, position)]
            data.append(value.lstrip())
        elif name == b"event":
            kind = value.lstrip()
        elif not name and not colon:
            if any(data):
                yield time, kind, b"\n".join(data)
            kind, data = b"", []


def _message(body: bytes) -> str:
    """The heart of an error's body, on one short line."""
    try:
        found = msgspec.json.decode(body)
    except (msgspec.DecodeError, ValueError):
        found = body.decode(errors="replace")
    for key in "error", "message", "detail":
        if isinstance(found, dict):
            found = found.get(key) or found
    text = " ".join(str(found).split()) or "(empty)"
    return text if len(text) <= 300 else f"{text[:300]}..."
