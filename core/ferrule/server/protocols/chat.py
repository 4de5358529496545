"""OpenAI's chat completions."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from ferrule.checks import Positive
from ferrule.errors import FerruleError
from ferrule.replies import Arguments, Call, Text
from ferrule.server.answer import Answer, Delta
from ferrule.server.job import MAX_TOOLS, Chat, Function, Job, Message, Name, Named
from ferrule.server.protocols.base import Unsupported, Writer
from ferrule.server.protocols.openai import ChoicesWriter, Sampled

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatTool(Struct):
    function: Function
    type: Literal["function"] = "function"


class FunctionName(Struct):
    name: Name


class ChosenTool(Struct):
    function: FunctionName
    type: Literal["function"] = "function"


ChatTools = Annotated[list[ChatTool], Meta(max_length=MAX_TOOLS)]
Messages = Annotated[list[Message], Meta(min_length=1)]


class ChatRequest(Sampled, kw_only=True):
    """Answers a conversation, with thoughts and tool calls apart from the text."""

    path: ClassVar[str] = "/v1/chat/completions"
    own_names: ClassVar[dict[str, str]] = {"prompt": "messages", "logprobs": "top_logprobs"}

    messages: Messages
    max_completion_tokens: Positive | None = None
    max_tokens: Positive | None = None
    logprobs: bool | None = False
    top_logprobs: int | None = None
    tools: ChatTools | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTool | None = None
    parallel_tool_calls: bool | None = True
    reasoning_effort: Effort | None = None

    include_reasoning: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: list[dict[str, str]] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    audio: Unsupported = None
    echo: Unsupported = None
    function_call: Unsupported = None
    functions: Unsupported = None
    web_search_options: Unsupported = None

    def job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise FerruleError("top_logprobs needs logprobs=true", "top_logprobs")
        choice, effort = self.tool_choice or "auto", self.reasoning_effort
        variables = {"reasoning_effort": effort} if effort else {}
        chat = Chat(
            messages=self.messages,
            tools=[tool.function for tool in self.tools or ()],
            tool_choice=Named(choice.function.name) if isinstance(choice, ChosenTool) else choice,
            parallel_calls=self.parallel_tool_calls is not False,
            thinks=effort != "none" if effort else None,
            continues_last_message=self.continue_final_message,
            adds_generation_prompt=self.add_generation_prompt,
            documents=self.documents,
            template=self.chat_template,
            template_kwargs=variables | (self.chat_template_kwargs or {}),
        )
        return self.job_for(
            chat,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
        )

    def writer(self, answer: Answer) -> Writer:
        return _Writer(answer, self)


class _Writer(ChoicesWriter):
    def __init__(self, answer: Answer, body: ChatRequest) -> None:
        super().__init__(answer, body, "chatcmpl", ("chat.completion", "chat.completion.chunk"))
        (self._generation,) = answer.ticket.generations
        self._with_thoughts = body.include_reasoning
        self._num_calls: dict[int, int] = {}
        """For each choice that has begun."""

    def whole(self, deltas: list[Delta]) -> object:
        choices = []
        for delta in deltas:
            self._num_calls[delta.index] = 0
            message: dict[str, Any] = {"role": "assistant", "content": None} | self._message(delta)
            for call in message.get("tool_calls", ()):
                del call["index"]
            if message.keys() == {"role", "content"}:
                message["content"] = message["content"] or ""
            choices.append(self._choice(delta, "message", message))
        return self.reply(choices, self.of_prompt(self._generation))

    def write(self, delta: Delta) -> bytes:
        opening = b"" if delta.index in self._num_calls else self._begin(delta.index)
        message = self._message(delta)
        if not (message or delta.ending or delta.logprobs or self.with_token_ids):
            return opening
        return opening + self.chunk(self._choice(delta, "delta", message))

    def _begin(self, index: int) -> bytes:
        self._num_calls[index] = 0
        choice = self._choice(
            Delta(index, [], [], None), "delta", {"role": "assistant", "content": ""}
        )
        return self.chunk(choice, self.of_prompt(self._generation))

    def _choice(self, delta: Delta, key: str, message: dict[str, Any]) -> dict[str, Any]:
        choice = {
            "index": delta.index,
            key: message,
            "logprobs": None,
            "finish_reason": delta.ending,
        }
        if delta.logprobs:
            choice["logprobs"] = {"content": self.scores.of_chat(delta.logprobs)}
        self.add_extras(choice, delta)
        return choice

    def _message(self, delta: Delta) -> dict[str, Any]:
        message: dict[str, Any] = {}
        for part in delta.parts:
            if type(part) is Text:
                message["content"] = message.get("content", "") + part.text
            elif isinstance(part, Call | Arguments):
                self._add_to_calls(message.setdefault("tool_calls", []), part, delta.index)
            elif self._with_thoughts:
                message["reasoning"] = message.get("reasoning", "") + part.text
        return message

    def _add_to_calls(self, calls: list[Any], part: Call | Arguments, choice: int) -> None:
        if isinstance(part, Call):
            call = {"index": self._num_calls[choice], "id": self.answer.new_call_id()}
            calls.append(
                call | {"type": "function", "function": {"name": part.name, "arguments": ""}}
            )
            self._num_calls[choice] += 1
        elif calls:
            calls[-1]["function"]["arguments"] += part.text
        else:
            calls.append(
                {"index": self._num_calls[choice] - 1, "function": {"arguments": part.text}}
            )
