"""From a conversation to a prompt."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ferrule.errors import FerruleError, describe
from ferrule.frontend.prompts import PromptReader, Tokenization
from ferrule.inputs import TokensPrompt
from ferrule.tokens.tokenizer import Tokenizer

Message = Mapping[str, Any]


def render_prompt(
    reader: PromptReader,
    messages: Sequence[Message],
    tokenization: Mapping[str, Any] | None,
    options: Mapping[str, Any],
) -> TokensPrompt:
    """`options` are those of `apply_chat_template`, which renders in Jinja's sandbox."""
    text = _render(reader.tokenizer, messages, {"add_generation_prompt": True, **options})
    # The template has written the special tokens.
    how = Tokenization.from_kwargs({"add_special_tokens": False, **(tokenization or {})})
    return {"prompt": text, "prompt_token_ids": reader.encode(text, how)}


def _render(
    tokenizer: Tokenizer | None, messages: Sequence[Message], options: dict[str, Any]
) -> str:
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
        message = f"cannot render the conversation: {describe(error)}"
        raise FerruleError(message, "messages") from None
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
