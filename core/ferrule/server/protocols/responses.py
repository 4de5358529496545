"""OpenAI's responses, without state: the request."""

from typing import Annotated, Any, ClassVar, Literal, Required, cast

from msgspec import Meta, Struct

from ferrule.checks import Count, Positive
from ferrule.errors import FerruleError
from ferrule.server.answer import Answer
from ferrule.server.job import MAX_TOOLS, Chat, Function, Job, Name, Named
from ferrule.server.protocols.base import Unsupported, Writer
from ferrule.server.protocols.chat import Effort
from ferrule.server.protocols.responses_writer import ResponsesWriter
from ferrule.server.protocols.turns import OneTurnRequest, Transcript


class ItemPart(Struct):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = ""
    refusal: str = ""


class Item(Struct):
    """A message may leave out its type, so one record has the fields of every kind."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    call_id: str | None = None
    name: Name | None = None
    arguments: str | None = None
    output: str | list[ItemPart] | None = None
    status: str | None = None

    def add_to(self, transcript: Transcript, index: int) -> None:
        def needed(name: str) -> Any:
            if (value := getattr(self, name)) is None:
                field = f"input[{index}].{name}"
                raise FerruleError(f"{field} is required in a {self.type}", field)
            return value

        match self.type:
            case "message":
                # As one with the instructions: many templates take one system message at most.
                role = "system" if self.role == "developer" else needed("role")
                transcript.say(role, _texts(needed("content")))
            case "reasoning":
                transcript.think(_texts(self.content or self.summary or ""))
            case "function_call":
                transcript.call(needed("call_id"), needed("name"), needed("arguments"))
            case "function_call_output":
                transcript.answer(self.call_id, "\n".join(_texts(needed("output"))))


class FunctionTool(Function):
    type: Required[Literal["function"]]


class ChosenFunction(Struct):
    type: Literal["function"]
    name: Name


class PlainFormat(Struct, tag="text"):
    pass


class ObjectFormat(Struct, tag="json_object"):
    pass


class SchemaFormat(Struct, tag="json_schema"):
    schema: dict[str, Any]
    name: str = "response"
    description: str | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: PlainFormat | ObjectFormat | SchemaFormat | None = None


class Reasoning(Struct):
    effort: Effort | None = None


class ResponsesRequest(OneTurnRequest, kw_only=True):
    """Answers a list of items. Nothing is stored, so each request brings its whole history."""

    path: ClassVar[str] = "/v1/responses"
    own_names: ClassVar[dict[str, str]] = {
        "prompt": "input",
        "messages": "input",
        "logprobs": "top_logprobs",
        "max_tokens": "max_output_tokens",
    }
    schema_field: ClassVar[str] = "text.format"

    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Annotated[list[FunctionTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenFunction | None = None
    parallel_tool_calls: bool | None = True
    text: TextConfig | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: Count | None = None
    metadata: dict[str, str] | None = None

    include_reasoning: bool = True

    background: Unsupported = None
    conversation: Unsupported = None
    moderation: Unsupported = None
    previous_input_messages: Unsupported = None
    previous_response_id: Unsupported = None
    prompt: Unsupported = None

    def job(self) -> Job:
        transcript, is_unfinished = Transcript(), False
        transcript.say("system", [self.instructions or ""])
        given = self.input
        items = [Item(role="user", content=given)] if isinstance(given, str) else given
        for index, item in enumerate(items):
            item.add_to(transcript, index)
            is_unfinished = item.status in ("in_progress", "incomplete")
        choice, effort = self.tool_choice or "auto", (self.reasoning or Reasoning()).effort
        variables = {"reasoning_effort": effort} if effort else {}
        chat = Chat(
            messages=transcript.messages("input"),
            tools=[_function(tool) for tool in self.tools or ()],
            tool_choice=Named(choice.name) if isinstance(choice, ChosenFunction) else choice,
            parallel_calls=self.parallel_tool_calls is not False,
            thinks=effort != "none" if effort else None,
            continues_last_message=is_unfinished and transcript.can_be_continued,
            template_kwargs=variables | (self.chat_template_kwargs or {}),
        )
        is_scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        logprobs = self.top_logprobs or 0 if is_scored else None
        return self.job_for(chat, max_tokens=self.max_output_tokens, logprobs=logprobs)

    def schema(self) -> dict[str, Any] | None:
        format = self.text and self.text.format
        if isinstance(format, SchemaFormat):
            return format.schema
        return {"type": "object"} if isinstance(format, ObjectFormat) else None

    def writer(self, answer: Answer) -> Writer:
        params = answer.ticket.generations[0].requests[0].params
        settings = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": (self.text or TextConfig()).format or PlainFormat()},
            "reasoning": self.reasoning or Reasoning(),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": self.top_logprobs or 0,
            "metadata": self.metadata or {},
            "background": False,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }
        return ResponsesWriter(answer, settings, self.include_reasoning)


def _texts(content: str | list[ItemPart]) -> list[str]:
    return [content] if isinstance(content, str) else [p.text or p.refusal for p in content]


def _function(tool: FunctionTool) -> Function:
    """Templates print all that it has, so it keeps only what tells the model something."""
    kept = {k: v for k, v in tool.items() if k != "type" and v not in (None, False)}
    return cast(Function, kept)
