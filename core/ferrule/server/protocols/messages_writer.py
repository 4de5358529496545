"""Anthropic's messages: the reply, and its stream."""

from typing import Any

from msgspec import Raw
from msgspec.json import encode

from ferrule.frontend.chat import as_object
from ferrule.replies import Text, Thought
from ferrule.server.answer import Answer
from ferrule.server.protocols.base import event
from ferrule.server.protocols.blocks import Block, BlocksWriter, is_object
from ferrule.server.refusals import Refusal

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "unsigned"  # never checked, but some clients drop a thought that has none


class MessagesWriter(BlocksWriter):
    """Clients parse a call's input as it comes, and raise if it is not JSON. So it is sent once it
    is an object, or has been wrapped in one, and empty deltas show life until then."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self._content: list[dict[str, Any]] = []

    def begin(self) -> bytes:
        return _event("message_start", message=self.reply())

    def open(self, block: Block) -> bytes:
        empty = _content(block, "") | ({"signature": ""} if block.kind is Thought else {})
        return _event("content_block_start", index=block.index, content_block=empty)

    def grow(self, block: Block, piece: str) -> bytes:
        if block.kind is Text:
            return _delta(block, {"type": "text_delta", "text": piece})
        if block.kind is Thought:
            return _delta(block, {"type": "thinking_delta", "thinking": piece})
        return _delta(block, {"type": "input_json_delta", "partial_json": ""})

    def close(self, block: Block, text: str) -> bytes:
        if block.kind is Text:
            last = b""
        elif block.kind is Thought:
            last = _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        else:
            text = text if is_object(text) else encode(as_object(text)).decode()
            last = _delta(block, {"type": "input_json_delta", "partial_json": text})
        self._content.append(_content(block, text))
        return last + _event("content_block_stop", index=block.index)

    def reply(self) -> dict[str, Any]:
        return {
            "id": f"msg_{self.answer.id}",
            "type": "message",
            "role": "assistant",
            "model": self.answer.model,
            "content": self._content,
            **self._stop(),
            "usage": self._usage(),
        }

    def end(self) -> bytes:
        totals = _event("message_delta", delta=self._stop(), usage=self._usage())
        return totals + _event("message_stop")

    def fail(self, refusal: Refusal) -> bytes:
        return event(refusal.body("/v1/messages"), "error")

    def _stop(self) -> dict[str, str | None]:
        if self.ending == "stop" and isinstance(self.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_reason}
        return {"stop_reason": self.ending and _REASONS[self.ending], "stop_sequence": None}

    def _usage(self) -> dict[str, Any]:
        usage = self.answer.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.thought_tokens},
        }


def _content(block: Block, text: str) -> dict[str, Any]:
    if block.kind is Text:
        return {"type": "text", "text": text}
    if block.kind is Thought:
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": Raw(text or "{}")}


def _delta(block: Block, delta: dict[str, str]) -> bytes:
    return _event("content_block_delta", index=block.index, delta=delta)


def _event(kind: str, **fields: object) -> bytes:
    return event({"type": kind, **fields}, kind)
