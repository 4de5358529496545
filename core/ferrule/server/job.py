"""The one request that every protocol is translated into."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Required, TypedDict

from msgspec import Meta

from ferrule.frontend.adapters import Found

MAX_N = 128
MAX_SAMPLES = 4096
"""Of all the prompts of a request together."""
MAX_LOGPROBS = 2**24
"""The entries that a request could come to hold."""
MAX_PARAMS_BYTES = 2**23
"""Of its sampling parameters as JSON, counted for each sample, as the engine has to read them."""
MAX_TOOLS = 1024

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Stop = Annotated[str, Meta(max_length=1024)]
Stops = Annotated[list[Stop], Meta(max_length=64)]


class Called(TypedDict):
    name: str
    arguments: NotRequired[str | dict[str, Any] | None]


class ToolCall(TypedDict):
    id: NotRequired[str | None]
    type: NotRequired[Literal["function"] | None]
    function: Called


class Message(TypedDict, total=False):
    """In the form of OpenAI's chat, which is also that of chat templates."""

    role: Required[Name]
    content: str | list[dict[str, Any] | str] | None
    name: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[ToolCall] | None
    tool_call_id: str | None


class Function(TypedDict, total=False):
    name: Required[Name]
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool | None


class Named(NamedTuple):
    """The tool that must be called."""

    name: str


@dataclass(kw_only=True)
class Chat:
    messages: list[Message]
    tools: list[Function] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Named = "auto"
    parallel_calls: bool = True
    thinks: bool | None = None
    """None leaves it to the template."""
    thought_budget: int | None = None
    """Unlike `thinking_token_budget`, it is no error for a model that does not think."""
    continues_last_message: bool = False
    adds_generation_prompt: bool = True
    documents: list[dict[str, str]] | None = None
    template: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Job:
    source: Chat | list[str] | list[list[int]]
    """A conversation, or prompts to complete."""
    sampling: dict[str, Any]
    """Fields of `SamplingParams`. Those that are missing or None take the model's defaults."""
    tokenization: dict[str, Any] = field(default_factory=dict)
    priority: int = 0
    cache_salt: str | None = None
    request_id: str | None = None
    lora: Found | None = None
