"""Requests that spell a conversation as a run of blocks, where templates want whole turns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from ferrule.errors import FerruleError
from ferrule.sampling_params import StructuredOutputsParams
from ferrule.server.job import Message, ToolCall
from ferrule.server.protocols.base import Unsupported
from ferrule.server.protocols.openai import Sampled
from ferrule.tokens.structures import check_schema


class OneTurnRequest(Sampled, kw_only=True):
    """Asks for a single reply, in an API that has a field of its own for the reply's schema."""

    schema_field: ClassVar[str]

    chat_template_kwargs: dict[str, Any] | None = None

    n: Literal[1] | None = None
    prompt_logprobs: Unsupported = None
    response_format: Unsupported = None
    return_token_ids: Unsupported = None

    def schema(self) -> dict[str, Any] | None:
        raise NotImplementedError

    def own_name(self, field: str | None) -> str | None:
        if field == "structured_outputs" and self.schema() is not None:
            return self.schema_field
        return super().own_name(field)

    def _form(self) -> StructuredOutputsParams | None:
        if (schema := self.schema()) is None:
            return super()._form()
        if self.structured_outputs:
            message = f"{self.schema_field} and structured_outputs cannot both be given"
            raise FerruleError(message, self.schema_field)
        try:  # here too, as a reply may repeat a schema that a forced call leaves unused
            check_schema(schema)
        except FerruleError as error:
            message = f"{self.schema_field} is refused, as {error}"
            raise FerruleError(message, self.schema_field) from None
        return StructuredOutputsParams(json=schema)


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    answered_call: str | None = None


class Transcript:
    """Neighbouring blocks of one role become one message, but each tool's result is its own."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: str, texts: Iterable[str]) -> None:
        """Only a user's turn can be empty."""
        if (said := [text for text in texts if text]) or role == "user":
            self._turn_of(role).texts += said

    def think(self, texts: Iterable[str]) -> None:
        if thought := [text for text in texts if text]:
            self._turn_of("assistant").thoughts += thought

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._turn_of("assistant").calls.append(
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        )

    def answer(self, call_id: str | None, text: str) -> None:
        self._turns.append(_Turn("tool", [text], answered_call=call_id))

    @property
    def can_be_continued(self) -> bool:
        """Whether it ends in the assistant's text."""
        last = self._turns[-1] if self._turns else _Turn("")
        return last.role == "assistant" and bool(last.texts) and not last.calls

    def messages(self, field: str) -> list[Message]:
        """`field` is where the request has them."""
        if not self._turns:
            raise FerruleError(f"{field} has nothing to reply to: add a user's message", field)
        return [
            {
                "role": turn.role,
                "content": "\n".join(turn.texts),
                "reasoning": "\n".join(turn.thoughts) or None,
                "tool_calls": turn.calls,
                "tool_call_id": turn.answered_call,
            }
            for turn in self._turns
        ]

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
