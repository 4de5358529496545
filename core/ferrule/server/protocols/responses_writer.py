"""OpenAI's responses: the reply, and its stream."""

import itertools
from typing import Any

from msgspec.structs import replace

from ferrule.logprobs import TokenLogprobs
from ferrule.replies import Arguments, Text, Thought
from ferrule.server.answer import Answer, Delta
from ferrule.server.protocols.base import event
from ferrule.server.protocols.blocks import Block, BlocksWriter, is_object
from ferrule.server.protocols.scores import Scores
from ferrule.server.refusals import Refusal

_STATUSES = {None: "in_progress", "length": "incomplete"}
_ID_PREFIXES = {Text: "msg", Thought: "rs", Arguments: "fc"}


class ResponsesWriter(BlocksWriter):
    """Each block is an output item, and a message or a thought has one part."""

    def __init__(self, answer: Answer, settings: dict[str, Any], with_thoughts: bool) -> None:
        """`settings` are the request's, which every response object repeats."""
        super().__init__(answer)
        self._settings, self._with_thoughts = settings, with_thoughts
        self._numbers = itertools.count()
        self._output: list[dict[str, Any]] = []
        self._scores = _TextScores(answer)
        self._item_id = ""
        self._place: dict[str, Any] = {}
        """How events refer to the open item's text."""

    def write(self, delta: Delta) -> bytes:
        if delta.logprobs:
            self._scores.rows += delta.logprobs
        if not self._with_thoughts:
            delta = replace(delta, parts=[p for p in delta.parts if type(p) is not Thought])
        return super().write(delta)

    def begin(self) -> bytes:
        kinds = "response.created", "response.in_progress"
        return b"".join(self._event(kind, response=self.reply()) for kind in kinds)

    def open(self, block: Block) -> bytes:
        self._item_id = f"{_ID_PREFIXES[block.kind]}_{self.answer.id}_{block.index}"
        self._place = {"item_id": self._item_id, "output_index": block.index}
        item = self._item(block, "in_progress")
        added = self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind is Arguments:
            self._scores.stop()
            return added
        self._place["content_index"] = 0
        return added + self._about("response.content_part.added", part=self._part(block, ""))

    def grow(self, block: Block, piece: str) -> bytes:
        if block.kind is Text:
            scores = self._scores.of(piece)
            return self._about("response.output_text.delta", delta=piece, logprobs=scores)
        if block.kind is Thought:
            return self._about("response.reasoning_text.delta", delta=piece)
        return self._about("response.function_call_arguments.delta", delta=piece)

    def close(self, block: Block, text: str) -> bytes:
        if block.kind is Arguments:
            item = self._item(block, "completed" if is_object(text) else "incomplete")
            item["arguments"] = text
            kind = "response.function_call_arguments.done"
            done = self._about(kind, name=block.name, arguments=text)
        else:
            item = self._item(block, "incomplete" if self.ending == "length" else "completed")
            item["content"] = [part := self._part(block, text)]
            if block.kind is Text:
                scores = part["logprobs"]
                done = self._about("response.output_text.done", text=text, logprobs=scores)
            else:
                done = self._about("response.reasoning_text.done", text=text)
            done += self._about("response.content_part.done", part=part)
        self._output.append(item)
        return done + self._event("response.output_item.done", output_index=block.index, item=item)

    def reply(self) -> dict[str, Any]:
        is_cut = self.ending == "length"
        return {
            "id": f"resp_{self.answer.id}",
            "object": "response",
            "created_at": self.answer.created,
            "model": self.answer.model,
            "status": _STATUSES.get(self.ending, "completed"),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": self._output,
            "usage": self._usage() if self.ending else None,
            **self._settings,
        }

    def end(self) -> bytes:
        response = self.reply()
        return self._event(f"response.{response['status']}", response=response)

    def fail(self, refusal: Refusal) -> bytes:
        """Some clients look for the failed response. OpenAI's raises at an event with `error`."""
        error = refusal.body("")["error"]
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        cause = {"code": code, "message": error["message"]}
        failed = self.reply() | {"status": "failed", "error": cause}
        return (
            self.begin_once()
            + self._event("response.failed", response=failed)
            + self._event("error", **cause, param=refusal.field, error=error)
        )

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        """Without its text."""
        item = {"id": self._item_id, "status": status}
        if block.kind is Text:
            return item | {"type": "message", "role": "assistant", "content": []}
        if block.kind is Thought:
            return item | {"type": "reasoning", "summary": [], "content": []}
        call = {"call_id": block.call_id, "name": block.name, "arguments": ""}
        return item | {"type": "function_call", **call}

    def _part(self, block: Block, text: str) -> dict[str, Any]:
        if block.kind is Thought:
            return {"type": "reasoning_text", "text": text}
        scores = self._scores.entries
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": scores}

    def _usage(self) -> dict[str, Any]:
        usage = self.answer.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.thought_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }

    def _about(self, kind: str, **fields: object) -> bytes:
        number = next(self._numbers)
        return event({"type": kind, "sequence_number": number, **self._place, **fields}, kind)

    def _event(self, kind: str, **fields: object) -> bytes:
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


class _TextScores:
    """Picks out the tokens that spell the text between the thought and the first call.

    It counts bytes, since the parser holds text back and a delta's parts are not its tokens'.
    """

    def __init__(self, answer: Answer) -> None:
        self.rows: list[TokenLogprobs] = []
        """Of every token so far, if the request is scored."""
        self.entries: list[dict[str, Any]] = []
        self._answer, self._scores = answer, Scores(answer, tokens_as_ids=False)
        self._next_row = self._bytes_owed = 0
        self._has_stopped = False

    def of(self, piece: str) -> list[dict[str, Any]]:
        """The entries that this much more text adds."""
        if not self.rows or self._has_stopped:
            return []
        first, frame = len(self.entries), b""
        if not first:  # white space before the text may have been dropped
            self._next_row = self._answer.usage.thought_tokens
            frame = " \n".replace(piece[0], "").encode()
        self._bytes_owed += len(piece.encode())
        while self._bytes_owed > 0 and self._next_row < len(self.rows):
            (entry,) = self._scores.of_chat([self.rows[self._next_row]])
            self._next_row += 1
            if spelled := bytes(entry["bytes"]).lstrip(frame):
                self.entries.append(entry)
                self._bytes_owed, frame = self._bytes_owed - len(spelled), b""
        return self.entries[first:]

    def stop(self) -> None:
        """Any later message has no entries."""
        self.entries, self._has_stopped = [], True
