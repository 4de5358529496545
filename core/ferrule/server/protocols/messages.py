"""Anthropic's messages: the requests."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from ferrule.checks import Count, Positive
from ferrule.errors import FerruleError
from ferrule.frontend.intake import Intake
from ferrule.server.answer import Answer
from ferrule.server.conversations import Conversations
from ferrule.server.job import MAX_TOOLS, Chat, Function, Job, Name, Named, Stops
from ferrule.server.protocols.base import Query, Unsupported, Writer
from ferrule.server.protocols.chat import Effort
from ferrule.server.protocols.messages_writer import MessagesWriter
from ferrule.server.protocols.turns import OneTurnRequest, Transcript

_BILLING = "x-anthropic-billing-header"


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    """Left out, as only Anthropic can read it."""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: Name
    input: dict[str, Any]


class ToolReferenceBlock(Struct, tag="tool_reference"):
    """Its name is enough, as every tool is in the prompt."""

    tool_name: str


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | ToolReferenceBlock] | None = None
    is_error: bool | None = False
    status: Literal["completed", "failed"] | None = None

    def text(self) -> str:
        """Templates have no place for a failure but the text."""
        blocks = _blocks(self.content or "")
        text = "\n".join(b.text if isinstance(b, TextBlock) else b.tool_name for b in blocks)
        return f"Error: {text}" if self.is_error or self.status == "failed" else text


class SystemTurn(Struct, tag_field="role", tag="system"):
    content: str | list[TextBlock]


class UserTurn(Struct, tag_field="role", tag="user"):
    content: str | list[TextBlock | ToolResultBlock]


class AssistantTurn(Struct, tag_field="role", tag="assistant"):
    content: str | list[TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock]


class ClientTool(Struct):
    name: Name
    input_schema: dict[str, Any]
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None

    def function(self) -> Function:
        function: Function = {"name": self.name}
        if self.description is not None:
            function["description"] = self.description
        function["parameters"] = self.input_schema
        if self.strict:
            function["strict"] = True
        return function


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = False

    def demand(self) -> Literal["auto", "none", "required"] | Named:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if not self.name:
            raise FerruleError("tool_choice.name is required for type 'tool'", "tool_choice.name")
        return Named(self.name)


class ThinkingConfig(Struct):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


Turns = Annotated[list[SystemTurn | UserTurn | AssistantTurn], Meta(min_length=1)]
ClientTools = Annotated[list[ClientTool], Meta(max_length=MAX_TOOLS)]


class MessagesRequest(OneTurnRequest, kw_only=True):
    """Answers a conversation in Anthropic's form, or continues the assistant's last message."""

    path: ClassVar[str] = "/v1/messages"
    own_names: ClassVar[dict[str, str]] = {"prompt": "messages", "stop": "stop_sequences"}
    schema_field: ClassVar[str] = "output_config.format"

    messages: Turns
    max_tokens: Positive
    system: str | list[TextBlock] | None = None
    tools: ClientTools | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    stop_sequences: Stops | None = None

    compaction: Unsupported = None
    container: Unsupported = None
    mcp_servers: Unsupported = None
    stop: Unsupported = None
    thread: Unsupported = None

    def job(self) -> Job:
        chat = _chat(self)
        if chat.continues_last_message and self.schema() is not None:
            message = f"{self.schema_field} binds a whole answer: end messages with a user's turn"
            raise FerruleError(message, self.schema_field)
        stops = [stop for stop in self.stop_sequences or () if stop]
        return self.job_for(chat, max_tokens=self.max_tokens, stop=stops)

    def schema(self) -> dict[str, Any] | None:
        format = (self.output_config or OutputConfig()).format or self.output_format
        return format.schema if format else None

    def writer(self, answer: Answer) -> Writer:
        return MessagesWriter(answer)


class CountTokensRequest(Query, kw_only=True):
    """The length of the prompt that /v1/messages would make of the same fields."""

    path: ClassVar[str] = "/v1/messages/count_tokens"

    messages: Turns
    system: str | list[TextBlock] | None = None
    tools: ClientTools | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    mcp_servers: Unsupported = None

    def reply(self, intake: Intake, conversations: Conversations) -> object:
        return {"input_tokens": len(conversations.prompt(_chat(self), {})["prompt_token_ids"])}


def _chat(body: MessagesRequest | CountTokensRequest) -> Chat:
    transcript = Transcript()
    for turn in SystemTurn(body.system or ""), *body.messages:
        _add(transcript, turn)
    choice, thinking = body.tool_choice or ToolChoice("auto"), body.thinking
    effort = body.output_config and body.output_config.effort
    variables = {"reasoning_effort": effort} if effort else {}
    return Chat(
        messages=transcript.messages("messages"),
        tools=[tool.function() for tool in body.tools or ()],
        tool_choice=choice.demand(),
        parallel_calls=not choice.disable_parallel_tool_use,
        thinks=thinking.type != "disabled" if thinking else None,
        thought_budget=thinking.budget_tokens if thinking else None,
        continues_last_message=transcript.can_be_continued,
        template_kwargs=variables | (body.chat_template_kwargs or {}),
    )


def _add(transcript: Transcript, turn: SystemTurn | UserTurn | AssistantTurn) -> None:
    if isinstance(turn, SystemTurn):
        transcript.say("system", (_unbilled(block.text) for block in _blocks(turn.content)))
        return
    for block in _blocks(turn.content or ""):
        match block:
            case TextBlock():
                transcript.say("user" if isinstance(turn, UserTurn) else "assistant", [block.text])
            case ThinkingBlock():
                transcript.think([block.thinking])
            case ToolUseBlock():
                transcript.call(block.id, block.name, block.input)
            case ToolResultBlock():
                transcript.answer(block.tool_use_id, block.text())


def _blocks(content: str | list[Any]) -> list[Any]:
    return [TextBlock(content)] if isinstance(content, str) else content


def _unbilled(text: str) -> str:
    """Claude Code opens with a line that differs in each request, and would defeat the cache."""
    return text.partition("\n")[2] if text.startswith(_BILLING) else text
