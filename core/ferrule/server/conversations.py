"""From a chat to its prompt, under the model's template, the operator's or the request's own."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ferrule.checks import checked
from ferrule.errors import FerruleError, describe
from ferrule.frontend.chat import source_of
from ferrule.frontend.intake import Intake
from ferrule.frontend.thoughts import Channels
from ferrule.inputs import TokensPrompt
from ferrule.replies import FALLBACK, Harmony, Layout, Tagged, ToolFormat
from ferrule.server.config import ServiceConfig
from ferrule.server.job import Chat, Message
from ferrule.server.tools import Calls, check_tools


class Conversations:
    """Several threads may use it at once."""

    def __init__(
        self,
        intake: Intake,
        config: ServiceConfig,
        template: str | None,
        choose: Callable[[str], ToolFormat | None],
    ) -> None:
        """`template` replaces the model's, and `choose` finds a template's format of tool calls."""
        self._intake, self._config, self._template, self._choose = intake, config, template, choose
        tokenizer = intake.tokenizer
        self.template = source_of(tokenizer, template)
        self.format = self._choose(self.template)
        self.is_harmony = isinstance(intake.guidance.thoughts, Channels)
        name = config.tool_call_parser
        if name != "auto" and (name in Harmony.names) != self.is_harmony:
            raise FerruleError(
                f"tool_call_parser={name!r} does not suit a model that is "
                f"{'' if self.is_harmony else 'not '}read as Harmony: leave it out"
            )
        self._reserved = {"messages"}
        if tokenizer is not None:
            self._reserved.update(inspect.signature(tokenizer.apply_chat_template).parameters)
            self._reserved.update(tokenizer.SPECIAL_TOKENS_ATTRIBUTES)

    def prompt(self, chat: Chat, tokenization: dict[str, Any]) -> TokensPrompt:
        check_tools(chat)
        template = self._own_template(chat) or self._template
        tools = [{"type": "function", "function": function} for function in chat.tools]
        begins_reply = chat.adds_generation_prompt and not chat.continues_last_message
        options = {
            **self._variables(chat),
            "chat_template": template,
            "tools": tools or None,
            "documents": chat.documents,
            "continue_final_message": chat.continues_last_message,
            "add_generation_prompt": begins_reply,
        }
        messages = [_without_blanks(message) for message in chat.messages]
        chats = self._intake.chats
        if not chats.habits(template).shows_tools and (calls := self.calls(chat)):
            content = messages[0].get("content", [])
            messages[0]["content"] = [
                calls.notice(),
                *([content] if isinstance(content, str) else content),
            ]
        return chats.prompt(messages, tokenization, options)

    def calls(self, chat: Chat) -> Calls | None:
        """None if no tool may be called."""
        if not chat.tools or chat.tool_choice == "none":
            return None
        if chat.tool_choice == "auto" and not (self.is_harmony or self._format(chat)):
            raise FerruleError(
                "tool_choice='auto' needs a model whose chat template writes tool calls in a known "
                "format: require a call or name the tool, or start with --tool-call-parser",
                "tool_choice",
            )
        return Calls(chat, self.layout(chat), self._intake)

    def layout(self, chat: Chat) -> Layout:
        return Harmony() if self.is_harmony else Tagged(self._format(chat) or FALLBACK)

    def _format(self, chat: Chat) -> ToolFormat | None:
        template = self._own_template(chat)
        return self._choose(template) if template else self.format

    def _own_template(self, chat: Chat) -> str | None:
        template = chat.template or chat.template_kwargs.get("chat_template")
        if template and not self._config.trust_request_chat_template:
            raise FerruleError(
                "a request's own chat_template is refused: leave it out, or start the server with "
                "--trust-request-chat-template",
                "chat_template",
            )
        return checked("chat_template", template, str | None)

    def _variables(self, chat: Chat) -> dict[str, Any]:
        """A request can set a template's variables, but not how it is rendered."""
        given = {k: v for k, v in chat.template_kwargs.items() if k != "chat_template"}
        if reserved := given.keys() & self._reserved:
            message = f"chat_template_kwargs cannot set {min(reserved)!r}: leave it out"
            raise FerruleError(message, "chat_template_kwargs")
        switches = () if chat.thinks is None else ("enable_thinking", "thinking")
        defaults = self._config.default_chat_template_kwargs or {}
        return defaults | dict.fromkeys(switches, chat.thinks) | given


def read_template(given: str | None) -> str | None:
    """`given` is a file's name or, if it has Jinja's braces and names no file, the text."""
    if given is None or ("{" in given and not os.path.isfile(given)):  # noqa: PTH113
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FerruleError(f"cannot read the chat template {given}: {describe(error)}") from None


def _without_blanks(message: Message) -> dict[str, Any]:
    """Templates test whether a key is there."""
    return {key: value for key, value in message.items() if value is not None and value != []}
