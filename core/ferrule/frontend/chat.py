"""From a conversation to a prompt."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ferrule.checks import checked
from ferrule.errors import FerruleError, describe
from ferrule.frontend.habits import THOUGHT_KEYS, Habits
from ferrule.frontend.prompts import PromptReader, Tokenization
from ferrule.inputs import TokensPrompt
from ferrule.tokens.tokenizer import Tokenizer

Message = Mapping[str, Any]


class Chats:
    """Every template renders in Jinja's sandbox. None stands for the model's own."""

    def __init__(self, reader: PromptReader) -> None:
        self._reader = reader
        self.habits = functools.lru_cache(16)(functools.partial(_habits, reader.tokenizer))

    def prompt(
        self,
        messages: Sequence[Message],
        tokenization: Mapping[str, Any] | None,
        options: Mapping[str, Any],
    ) -> TokensPrompt:
        """`options` are those of `apply_chat_template`."""
        habits = self.habits(checked("chat_template", options.get("chat_template"), str | None))
        if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
            raise FerruleError("a conversation is a list of one or more messages")
        try:
            conversation = habits.fit([_plain(message) for message in messages])
            tools = habits.fit_tools(options.get("tools"))
            text = _render(self._reader.tokenizer, conversation, {**options, "tools": tools})
        except Exception as error:
            message = f"cannot render the messages: {describe(error)}"
            raise FerruleError(message, "messages") from None
        # The template has written the special tokens.
        how = Tokenization.from_kwargs({"add_special_tokens": False, **(tokenization or {})})
        return {"prompt": text, "prompt_token_ids": self._reader.encode(text, how)}


def source_of(tokenizer: Tokenizer | None, template: str | None) -> str:
    """The template's text. A model may have several, such as one for tools."""
    found = template or getattr(tokenizer, "chat_template", None) or ""
    return "".join(found.values()) if isinstance(found, dict) else found


def as_object(arguments: str) -> dict[str, Any]:
    """A call's arguments. What a model left broken is wrapped, and so is neither lost nor run."""
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(arguments.strip() or "{}", type=dict[str, Any])
    return {"INVALID_JSON": arguments}


def _habits(tokenizer: Tokenizer | None, template: str | None) -> Habits:
    if tokenizer is None:
        raise FerruleError("chat needs a tokenizer: leave out skip_tokenizer_init")
    if not (source := source_of(tokenizer, template)):
        raise FerruleError(
            "this model has no chat template: use its instruction-tuned version, pass "
            "chat_template (--chat-template to a server), or have it complete plain text"
        )
    if template and "{" not in template:
        message = f"chat_template is the template's text, not a name such as {template[:99]!r}"
        raise FerruleError(message, "chat_template")

    def render(messages: list[Any], tools: list[Any] | None) -> str:
        with contextlib.suppress(Exception):
            return _render(tokenizer, messages, {"chat_template": template, "tools": tools})
        return ""

    return Habits.of(render, source)


def _render(tokenizer: Tokenizer, messages: list[Any], options: Mapping[str, Any]) -> str:
    settings = {"add_generation_prompt": True, **options, "tokenize": False}
    text: str = tokenizer.apply_chat_template(messages, **settings)
    return text


def _plain(message: Message) -> dict[str, Any]:
    """Templates take content as one string, arguments as an object, and a thought by any name."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise FerruleError("each message is a dictionary with a role and a content")
    calls, content = message.get("tool_calls"), message.get("content")
    if content is None and message["role"] != "assistant":
        raise FerruleError(f"a message of role {message['role']!r} needs a content")
    parts = content if isinstance(content, list) else [content or ""]
    plain = {**message, "content": "\n".join(map(_text_of, parts))}
    if thought := next(filter(None, map(message.get, THOUGHT_KEYS)), None):
        plain |= dict.fromkeys(THOUGHT_KEYS, thought)
    if not calls:
        plain.pop("tool_calls", None)
    else:
        plain["tool_calls"] = [{**call, "function": _parsed(call["function"])} for call in calls]
    return plain


def _text_of(part: object) -> str:
    if isinstance(part, Mapping):
        if part.get("type") != "text":
            raise FerruleError(f"content of type {part.get('type')!r} is not supported, only text")
        part = part.get("text")
    if not isinstance(part, str):
        raise FerruleError(f"a message's content is text, not {type(part).__name__}")
    return part


def _parsed(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    return {
        **function,
        "arguments": as_object(arguments) if isinstance(arguments, str) else arguments,
    }
