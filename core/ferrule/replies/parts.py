"""What a reply is made of, and the tools that it may call."""

from typing import Any

import msgspec


class Text(msgspec.Struct):
    """More of the answer."""

    text: str


class Thought(msgspec.Struct):
    """More of the reasoning."""

    text: str


class Call(msgspec.Struct):
    """A tool call begins."""

    name: str


class Arguments(msgspec.Struct):
    """More of the last call's JSON arguments."""

    text: str


Part = Text | Thought | Call | Arguments


class Tool(msgspec.Struct, frozen=True):
    name: str
    parameters: dict[str, Any] | None = None
    """A JSON schema. Without one, the tool takes no arguments."""
    strict: bool = False
    """Whether the schema binds even when the model is free not to call."""
