"""From a chat to its prompt, to the grammar that its tools call for, and to its reply's parser."""

import inspect
import json
import os
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from ferrule.checks import checked
from ferrule.errors import FerruleError, describe
from ferrule.frontend.chat import source_of
from ferrule.frontend.guidance import Stage
from ferrule.frontend.intake import Intake
from ferrule.inputs import TokensPrompt
from ferrule.replies import (
    END_THINK,
    FALLBACK,
    THINK,
    ReplyParser,
    Tool,
    ToolFormat,
    calls_grammar,
)
from ferrule.sampling_params import StructuredOutputsParams
from ferrule.server.config import ServiceConfig
from ferrule.server.job import Chat, Message, Named
from ferrule.tokens.detokenizer import Vocabulary
from ferrule.tokens.structures import check_schema, enforceable, grammar_source, schema_of
from ferrule.tokens.tokenizer import single_id, special_ids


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
        self._texts: dict[tuple[str, ...], Vocabulary] = {}
        self._reserved = {"messages"}
        if tokenizer is not None:
            self._reserved.update(inspect.signature(tokenizer.apply_chat_template).parameters)
            self._reserved.update(tokenizer.SPECIAL_TOKENS_ATTRIBUTES)

    def prompt(self, chat: Chat, tokenization: dict[str, Any]) -> TokensPrompt:
        _check_tools(chat)
        template = self._own_template(chat) or self._template
        tools = [{"type": "function", "function": function} for function in chat.tools]
        options = {
            **self._variables(chat),
            "chat_template": template,
            "tools": tools or None,
            "documents": chat.documents,
            "continue_final_message": chat.continues_last_message,
            "add_generation_prompt": chat.adds_generation_prompt
            and not chat.continues_last_message,
        }
        messages = [_without_blanks(message) for message in chat.messages]
        format, chats = self._format_of(chat), self._intake.chats
        if format and not chats.habits(template).shows_tools:
            messages[0]["content"] = _with_tools(messages[0].get("content", []), chat, format)
        return chats.prompt(messages, tokenization, options)

    def form(
        self, chat: Chat, asked: StructuredOutputsParams | None
    ) -> StructuredOutputsParams | None:
        """What the answer is held to, where the request has `asked` for a form of its own."""
        if not (format := self._format_of(chat)):
            return asked
        tools = _callable(chat)
        otherwise: Literal["text"] | dict[str, Any] | None = None
        if chat.tool_choice == "auto":
            if not asked and not any(tool.strict for tool in tools):
                return None
            if asked and asked.json is None and not asked.json_object:
                message = "beside tools, structured_outputs must be JSON: or set tool_choice='none'"
                raise FerruleError(message, "structured_outputs")
            otherwise = schema_of(asked) if asked else "text"
        lark = calls_grammar(
            format, tools, single=_is_single(chat), otherwise=otherwise, token_id=self._special_id
        )
        return StructuredOutputsParams(grammar=lark)

    def blame_a_tool(self, chat: Chat) -> None:
        """Once a grammar has been refused: raises for the first tool whose schema is at fault."""
        for tool in _callable(chat) if self._format_of(chat) else ():
            if tool.strict or chat.tool_choice != "auto":
                alone = calls_grammar(
                    FALLBACK, [tool], single=True, otherwise=None, token_id=lambda _: None
                )
                try:
                    self._intake.guidance.grammars.check(
                        grammar_source(StructuredOutputsParams(grammar=alone))
                    )
                except FerruleError as error:
                    message = f"in tools, the parameters of {tool.name!r}: {error}"
                    raise FerruleError(message, "tools") from None

    def text(self, chat: Chat) -> Vocabulary:
        """It leaves out special tokens, but not those that the parser looks for."""
        format = self._format_of(chat)
        marks = (THINK, END_THINK, *(format.markers if format else ()))
        if marks not in self._texts:
            tokenizer = self._intake.require_tokenizer()
            kept = {single_id(tokenizer, mark) for mark in marks}
            self._texts[marks] = Vocabulary(tokenizer, special_ids(tokenizer) - kept)
        return self._texts[marks]

    def parser(self, chat: Chat, stage: Stage) -> ReplyParser | None:
        """None if the reply can only be text."""
        format = self._format_of(chat)
        if stage == "off" and not format:
            return None
        return ReplyParser(stage, format, _callable(chat), _is_single(chat))

    def _format_of(self, chat: Chat) -> ToolFormat | None:
        """None if no tool may be called."""
        if not chat.tools or chat.tool_choice == "none":
            return None
        template = self._own_template(chat)
        format = self._choose(template) if template else self.format
        if not format and chat.tool_choice == "auto":
            raise FerruleError(
                "tool_choice='auto' needs a model whose chat template writes tool calls in a known "
                "format: require a call or name the tool, or start with --tool-call-parser",
                "tool_choice",
            )
        return format or FALLBACK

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

    def _special_id(self, marker: str) -> int | None:
        found = single_id(self._intake.tokenizer, marker)
        tokens = self._intake.guidance.grammars.tokens
        return found if found is not None and tokens.is_special_token(found) else None


def read_template(given: str | None) -> str | None:
    """`given` is a file's name or, if it has Jinja's braces and names no file, the text."""
    if given is None or ("{" in given and not os.path.isfile(given)):  # noqa: PTH113
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FerruleError(f"cannot read the chat template {given}: {describe(error)}") from None


def _without_blanks(message: Message) -> dict[str, Any]:
    """Templates test whether a key is there, and have two names for a thought."""
    plain = {key: value for key, value in message.items() if value is not None and value != []}
    if thought := plain.get("reasoning") or plain.get("reasoning_content"):
        plain |= {"reasoning": thought, "reasoning_content": thought}
    return plain


def _with_tools(content: str | list[Any], chat: Chat, format: ToolFormat) -> list[Any]:
    """For a template that would leave the model to guess at them."""
    head, tail = format.spell("NAME")
    call = f'{format.opener}{format.before}{head}{{"PARAMETER": "VALUE"}}{tail}{format.after}'
    tools = "\n".join(json.dumps(function, ensure_ascii=False) for function in chat.tools)
    notice = f"You can call these tools:\n{tools}\n\nTo call one, write:\n{call}\n"
    return [notice, *([content] if isinstance(content, str) else content)]


def _check_tools(chat: Chat) -> None:
    try:
        check_schema(chat.tools)
    except FerruleError as error:
        raise FerruleError(f"the list of tools is refused, as {error}", "tools") from None
    names = {function["name"] for function in chat.tools}
    if len(names) < len(chat.tools):
        raise FerruleError("two tools have the same name: give each its own", "tools")
    if isinstance(chat.tool_choice, Named) and chat.tool_choice.name not in names:
        message = f"tool_choice names {reprlib.repr(chat.tool_choice.name)}, which is not in tools"
        raise FerruleError(message, "tool_choice")
    if chat.tool_choice == "required" and not names:
        raise FerruleError("tool_choice requires a call, but there are no tools", "tool_choice")


def _callable(chat: Chat) -> list[Tool]:
    tools = [
        Tool(f["name"], enforceable(f.get("parameters") or {}), bool(f.get("strict")))
        for f in chat.tools
    ]
    choice = chat.tool_choice
    return [tool for tool in tools if not isinstance(choice, Named) or tool.name == choice.name]


def _is_single(chat: Chat) -> bool:
    return not chat.parallel_calls or isinstance(chat.tool_choice, Named)
