"""From a conversation to the text of a prompt."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.errors import FerruleError, describe
from ferrule.tokens.tokenizer import Tokenizer

Message = Mapping[str, Any]


def render_chat(tokenizer: Tokenizer | None, messages: Sequence[Message], **options: Any) -> str:
    """`options` are those of `apply_chat_template`, which renders in Jinja's sandbox.

    The text has its special tokens already, so it must be tokenised without adding any.
    """
    if tokenizer is None:
        raise FerruleError("chat needs a tokenizer: leave out skip_tokenizer_init")
    if not (options.get("chat_template") or tokenizer.chat_template):
        raise FerruleError(
            "this model has no chat template: use its instruction-tuned version, pass "
            "chat_template, or give plain text to generate()"
        )
    if isinstance(template := options.get("chat_template"), str) and "{" not in template:
        raise FerruleError(f"chat_template is the template's text, not a name such as {template!r}")
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise FerruleError("a conversation is a list of one or more messages")
    try:
        conversation = [_for_template(message) for message in messages]
        text: str = tokenizer.apply_chat_template(conversation, **options | {"tokenize": False})
    except Exception as error:
        raise FerruleError(f"cannot render the conversation: {describe(error)}") from None
    return text


def _for_template(message: Message) -> dict[str, Any]:
    """Templates take a message's content as one string, and a call's arguments as an object."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise FerruleError("each message is a dictionary with a role and a content")
    calls, content = message.get("tool_calls"), message.get("content")
    if content is None and message["role"] != "assistant":
        raise FerruleError(f"a message of role {message['role']!r} needs a content")
    parts = content if isinstance(content, list) else [content or ""]
    plain = {**message, "content": "\n".join(map(_text_of, parts))}
    if calls:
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
        "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments,
    }
