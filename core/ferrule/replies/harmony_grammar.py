"""Writes the llguidance grammars that hold a reply in Harmony.

A thought and an answer begin with the same token, so one grammar must follow both. It stops short
of `<|return|>` and `<|call|>`, which end the text as any end-of-text token does.
"""

import json
import re
from collections.abc import Sequence

from ferrule.errors import FerruleError
from ferrule.replies.grammar import Otherwise, arguments_schema, json_rule, quoted
from ferrule.replies.layout import Stage
from ferrule.replies.parts import Tool

_NAME = r"[^\s<]+"
_UNBOUNDED = 2**31
_WITHOUT_THOUGHT = "start: messages_in_harmony\n"
"""The first line of a grammar from `of_calls`, which `with_thought` knows it by and replaces."""

_COMMON = """\
next: <|end|> <|start|> "assistant"
final: <|channel|> "final" body
preamble: <|channel|> "commentary" <|message|> TEXT next
body: (" "? <|constrain|> " "? "json" | " " "json")? <|message|>
TEXT: /(?s:.+)/
"""


def of_calls(tools: Sequence[Tool], otherwise: Otherwise) -> str:
    """As `Layout.calls_grammar`."""
    calls = []
    for tool in tools:
        if not re.fullmatch(_NAME, tool.name):
            raise FerruleError(
                f"this model cannot write the tool name {tool.name!r}: use letters, digits, '_' "
                "and '-'",
                "tools",
            )
        arguments = json_rule(arguments_schema(tool, otherwise), tool.strict)
        calls.append(f"{_call_header(quoted(tool.name))} {arguments}")
    return _WITHOUT_THOUGHT + _messages(calls, otherwise)


def with_thought(source: str | None, stage: Stage, budget: int | None) -> str:
    """A whole reply: a thought of up to `budget` tokens, and then what `source` allows.

    That is a grammar from `of_calls`, any other for the final answer, or None for any messages.
    """
    answer: list[dict[str, object]] = []
    if source is None:
        rules = _messages([f"{_call_header(f'/{_NAME}/')} TEXT?"], "text")
    elif holds_calls(source):
        rules = source.removeprefix(_WITHOUT_THOUGHT)
    else:
        rules = f"messages_in_harmony: final @answer\n{_COMMON}"
        is_lark = not source.lstrip().startswith("{")
        answer = [{"lark_grammar": source}] if is_lark else json.loads(source)["grammars"]
        answer[0]["name"] = "answer"
    main = _start(stage, budget) + rules
    return json.dumps({"grammars": [{"lark_grammar": main}, *answer]}, ensure_ascii=False)


def holds_calls(source: str) -> bool:
    return source.startswith(_WITHOUT_THOUGHT)


def _start(stage: Stage, budget: int | None) -> str:
    """A prompt that ends between messages leaves the role to the model."""
    role = '(<|start|> "assistant")?'
    if budget == 0:
        return f"start: {'next' if stage == 'open' else role} messages_in_harmony\n"
    thought = "thought? next"
    if stage != "open":
        thought = f'{role} (<|channel|> "analysis" <|message|> {thought})?'
    limit = f"[max_tokens={min(budget, _UNBOUNDED)}]" if budget else ""
    return f"start: {thought} messages_in_harmony\nthought{limit}: /(?s:.+)/\n"


def _messages(calls: list[str], otherwise: Otherwise) -> str:
    if otherwise == "text":
        choice = "preamble? (call | final TEXT?)"
    else:
        choice = "call" if otherwise is None else f"call | final {json_rule(otherwise)}"
    return f"messages_in_harmony: {choice}\ncall: " + "\n    | ".join(calls) + f"\n{_COMMON}"


def _call_header(name: str) -> str:
    recipient, channel = f'" " "to=functions." {name}', '<|channel|> "commentary"'
    return f"({recipient} {channel} | {channel} {recipient}) body"
