"""The one output pipeline: from a job's tokens to the deltas that every protocol writes."""

import dataclasses
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from msgspec import Struct

from ferrule.frontend.async_pipeline import Ticket
from ferrule.frontend.generation import Completion
from ferrule.frontend.intake import Intake
from ferrule.logprobs import TokenLogprobs
from ferrule.outputs import CompletionOutput
from ferrule.protocol import Ints
from ferrule.replies import Call, Part, ReplyParser, Text, Thought
from ferrule.server.refusals import Refusal

Ending = Literal["stop", "length", "tool_calls"]


class Delta(Struct):
    """What is new for one choice. In an answer that is not streamed, that is all of it."""

    index: int
    """Of the choice: the samples of the first prompt come first."""
    parts: list[Part]
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    ending: Ending | None = None
    stop_reason: int | str | None = None
    routed_experts: Ints | None = None


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    thought_tokens: int
    """Among the output tokens."""


class Choice:
    def __init__(
        self,
        index: int,
        completion: Completion,
        parser: ReplyParser | None = None,
        thought_end: int | None = None,
    ) -> None:
        self._index, self._completion, self._parser = index, completion, parser
        self._thought_end = thought_end
        """The token that ends a thought, until it has come."""
        self.num_tokens = self.num_thought_tokens = 0
        self._has_called = False

    def take(self) -> Delta | None:
        if not (new := self._completion.take(self._index)):
            return None
        self.num_tokens += len(new.token_ids)
        if self._parser:
            parts = self._parse(self._parser, new)
        else:
            parts = [Text(new.text)] if new.text else []
        delta = Delta(self._index, parts, new.token_ids, new.logprobs)
        if new.finish_reason:
            delta.ending, delta.stop_reason = self._ending(new), new.stop_reason
            delta.routed_experts = new.routed_experts
        return delta

    def _parse(self, parser: ReplyParser, new: CompletionOutput) -> list[Part]:
        parts = parser.feed(new.text)
        if new.finish_reason:
            parts += parser.finish()
        if parts and not self.num_thought_tokens and type(parts[0]) is not Thought:
            self._thought_end = None  # only a reply that begins with a thought counts one
        for part in parts:
            if type(part) is Call:
                self._has_called = True
            elif type(part) is Thought and self._thought_end is not None:
                self.num_thought_tokens = self.num_tokens
        if self.num_thought_tokens and self._thought_end in new.token_ids:
            after = len(new.token_ids) - new.token_ids.index(self._thought_end) - 1
            self.num_thought_tokens, self._thought_end = self.num_tokens - after, None
        return parts

    def _ending(self, last: CompletionOutput) -> Ending:
        if (finish := self._completion.finish) and finish.reason == "error":
            raise Refusal(400 if finish.field else 500, str(finish.detail), finish.field)
        if last.finish_reason != "stop":
            return "length"
        is_whole = self._has_called and self._parser and self._parser.calls_are_whole
        return "tool_calls" if is_whole else "stop"


@dataclasses.dataclass
class Answer:
    """All that a protocol's writer needs to know."""

    id: str
    model: str
    ticket: Ticket
    choices: list[Choice]
    intake: Intake
    new_call_id: Callable[[], str]
    tokens_as_ids: bool
    """The server's default for naming tokens in log-probabilities."""
    created: int = dataclasses.field(default_factory=lambda: int(time.time()))

    def take(self) -> list[Delta]:
        return [delta for choice in self.choices if (delta := choice.take())]

    @property
    def usage(self) -> Usage:
        """Of what has been taken."""
        generations = self.ticket.generations
        return Usage(
            sum(len(each.prompt.token_ids) for each in generations),
            sum(each.completions[0].num_cached_tokens or 0 for each in generations),
            sum(choice.num_tokens for choice in self.choices),
            sum(choice.num_thought_tokens for choice in self.choices),
        )
