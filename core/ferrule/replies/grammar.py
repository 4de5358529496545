"""Writes the llguidance grammars that hold a reply to tool calls."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from ferrule.errors import FerruleError
from ferrule.replies.parts import Tool
from ferrule.replies.reader import ARGUMENT_KEYS
from ferrule.replies.tool_format import ToolFormat

Schema = dict[str, Any]
Otherwise = Literal["text"] | Schema | None
"""What a model may write in place of calls."""

_SPACE = r"[\x20\x0A\x0D\x09]"
_BOUNDED_SPACE = _SPACE + "{1,20}"
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def calls_grammar(
    format: ToolFormat,
    tools: Sequence[Tool],
    *,
    single: bool,
    otherwise: Otherwise,
    token_id: Callable[[str], int | None],
) -> str:
    """As `Layout.calls_grammar`, for calls within text, in the format's own spelling."""
    if not tools:
        raise FerruleError("a tool call needs at least one tool")
    special = {mark: id_ for mark in format.markers if (id_ := token_id(mark)) is not None}

    def spelled(text: str) -> str:
        return _spelled(text, special)

    def call(index: int, tool: Tool) -> str:
        schema = arguments_schema(tool, otherwise)
        if format.bare and isinstance(otherwise, dict):
            return json_rule(_call_object(tool.name, schema), tool.strict)
        if format.bare and otherwise == "text":
            return f'HEAD_{index} {json_rule(schema, tool.strict)} "}}"'
        head, tail = format.spell(tool.name)
        return f"{spelled(head)} {json_rule(schema, tool.strict)} {spelled(tail)}"

    opener = spelled(format.opener)
    if otherwise == "text":
        rules = _text_rules(format, tools, opener, format.opener in special)
    else:
        answer = "" if otherwise is None else f" | {json_rule(otherwise)}"
        rules = [f"start: SPACE? ({opener}{'?' if format.bare else ''} calls{answer})"]
    more = "" if single else f"({spelled(format.between)} call)*"
    rules += [
        f"calls: {spelled(format.before)} call {more} {spelled(format.after)}",
        "call: " + "\n    | ".join(call(index, tool) for index, tool in enumerate(tools)),
        f"SPACE: /{_BOUNDED_SPACE}/",
    ]
    return "\n".join(rules) + "\n"


def _text_rules(
    format: ToolFormat, tools: Sequence[Tool], opener: str, opener_is_special: bool
) -> list[str]:
    """Free text holds nothing that the parser would take for a call, such as an opener that is
    spelt out in ordinary tokens."""
    free = "ANY & ~(BARE_CALL ANY)" if format.bare else "ANY"
    rules = [
        "start: TEXT? | lead calls" + (" | calls" if format.bare else ""),
        f"TEXT: /(?s:.+)/ & FREE & ~(ANY {quoted(format.opener)} ANY)",
        f"lead: TEXT? {opener}" if opener_is_special else f"lead[lazy]: FREE {opener}",
        f"FREE: {free}",
        "ANY: /(?s:.*)/",
    ]
    return rules + _bare_rules(tools) if format.bare else rules


def _bare_rules(tools: Sequence[Tool]) -> list[str]:
    """`BARE_CALL` is each start that the parser takes for a call's. A call's head is one lexeme,
    which runs on past the point at which it can no longer be free text."""
    names = [quoted(json.dumps(tool.name, ensure_ascii=False)) for tool in tools]
    keys = "|".join(ARGUMENT_KEYS)
    return [
        f'BARE_CALL: GAP "{{" GAP ("," GAP)? (/"({keys})"/ | NAME_MEMBER | TYPE_MEMBER)',
        f'NAME_MEMBER: /"name"/ GAP ":" GAP ({" | ".join(names)})',
        'TYPE_MEMBER: /"type"/ GAP ":" GAP /"function"/',
        f"GAP: /{_SPACE}*/",
        'BEFORE_NAME: SPACE? "{" SPACE? (/"type": ?"function",/ SPACE?)? /"name": ?/',
        'AFTER_NAME: "," SPACE? /"parameters": ?/',
        *(f"HEAD_{index}: BEFORE_NAME {name} AFTER_NAME" for index, name in enumerate(names)),
    ]


def arguments_schema(tool: Tool, otherwise: Otherwise) -> Schema:
    if otherwise == "text" and not tool.strict:
        return {"type": "object"}
    if not tool.parameters:
        return _NO_ARGUMENTS
    kind = tool.parameters.get("type", "object")
    if kind != "object" and not (isinstance(kind, list) and "object" in kind):
        message = f"in tools, the parameters of {tool.name!r} must have the type 'object'"
        raise FerruleError(message, "tools")
    return tool.parameters | {"type": "object"}


def _call_object(name: str, arguments: Schema) -> Schema:
    """A bare call as one schema. The lexer never steps back, so a call and an answer that both
    begin with a brace must be made of the same lexemes."""
    # `$id` keeps references within the tool's schema, unless `$schema` names an older draft.
    nested = {key: value for key, value in arguments.items() if key != "$schema"}
    return {
        "type": "object",
        "properties": {"name": {"const": name}, "parameters": {"$id": "tool"} | nested},
        "required": ["name", "parameters"],
        "additionalProperties": False,
    }


def json_rule(schema: Schema, is_strict: bool = True) -> str:
    """Unless it is strict, a keyword that cannot be enforced is passed over, not refused.

    A schema's own options are replaced whole, since several of them can add white space.
    """
    options = {"whitespace_pattern": _BOUNDED_SPACE, "lenient": not is_strict}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def _spelled(text: str, special: dict[str, int]) -> str:
    pieces = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
    return " ".join(f"<[{special[p]}]>" if p in special else quoted(p) for p in pieces if p)


def quoted(text: str) -> str:
    """As a string of JSON, which is also one of Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
