"""Chat templates differ in what they can take. Each is tried out, and histories are cut to fit."""

import hashlib
import itertools
import json
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

Message = dict[str, Any]
Render = Callable[[list[Message], list[Any] | None], str]
"""From messages and tools to a prompt, which is empty if the template raises."""

THOUGHT_KEYS = "reasoning", "reasoning_content", "thinking"

_MARK = "Zq7"
_TOOL = {"name": f"tool{_MARK}", "parameters": {"type": "object", "properties": {}}}
_UNDESCRIBED = [{"type": "function", "function": _TOOL}]
_TOOLS = [{"type": "function", "function": _TOOL | {"description": ""}}]


class Habits(NamedTuple):
    """The defaults leave a history as it is."""

    shows_tools: bool = True
    drops_developer: bool = False
    drops_late_system: bool = False
    wants_arguments_as_text: bool = False
    wants_calls_without_content: bool = False
    wants_one_call: bool = False
    wants_short_ids: bool = False
    wants_descriptions: bool = False
    wants_thought_or_content: bool = False
    """Beside calls."""

    @classmethod
    def of(cls, render: Render, source: str) -> Self:
        def shows(habits: Self, history: list[Message], times: int = 1) -> bool:
            return render(habits.fit(history), _TOOLS).count(f"said{_MARK}") >= times

        def shows_late(role: str) -> bool:
            history = [_says("user"), _says("assistant"), _says(role, f"said{_MARK}")]
            return shows(cls(), [*history, _says("user")])

        plain = cls(
            shows_tools=f"tool{_MARK}" in render([_says("user")], _TOOLS),
            drops_developer="developer" not in source or not shows_late("developer"),
            drops_late_system=not shows_late("system"),
        )
        # The fewest changes first, until both calls of a turn show.
        changes = sorted(itertools.product((False, True), repeat=4), key=sum)
        trials = (cls(*plain[:3], *each) for each in changes)
        habits = next((each for each in trials if shows(each, _two_calls(), times=2)), plain)
        wordy = _two_calls(content="text", **dict.fromkeys(THOUGHT_KEYS, "text"))
        return habits._replace(
            wants_descriptions=plain.shows_tools and not render([_says("user")], _UNDESCRIBED),
            wants_thought_or_content=shows(habits, _two_calls()) and not shows(habits, wordy),
        )

    def fit_tools(self, tools: list[Any] | None) -> list[Any] | None:
        return [_described(tool) for tool in tools] if tools and self.wants_descriptions else tools

    def fit(self, messages: list[Message]) -> list[Message]:
        if self.drops_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if self.drops_late_system and any(m["role"] == "system" for m in messages[1:]):
            text = "\n".join(m["content"] for m in messages if m["role"] == "system")
            messages = [_says("system", text), *(m for m in messages if m["role"] != "system")]
        if self.wants_one_call:
            messages = list(_one_call_a_turn(messages))
        return [fitted for message in messages for fitted in self._fit_calls(message)]

    def _fit_calls(self, message: Message) -> Iterator[Message]:
        if self.wants_short_ids and "tool_call_id" in message:
            message = message | {"tool_call_id": _short(message["tool_call_id"])}
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [self._fit_call(call) for call in calls]}
            if self.wants_thought_or_content and message.get("thinking") and message["content"]:
                both = f"{message['thinking']}\n{message['content']}"
                message |= dict.fromkeys(THOUGHT_KEYS, both) | {"content": ""}
            if self.wants_calls_without_content:
                if message["content"]:
                    yield _says(message["role"], message["content"])
                message["content"] = None
        yield message

    def _fit_call(self, call: dict[str, Any]) -> dict[str, Any]:
        if self.wants_arguments_as_text:
            text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            call = call | {"function": call["function"] | {"arguments": text}}
        return call | {"id": _short(call.get("id"))} if self.wants_short_ids else call


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its own result."""
    rest = deque(messages)
    while rest:
        message = rest.popleft()
        if len(calls := message.get("tool_calls") or ()) < 2:
            yield message
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))
        for place, call in enumerate(calls):
            yield (_says(message["role"], "") if place else message) | {"tool_calls": [call]}
            yield from results[place : place + 1]
        yield from results[len(calls) :]


def _described(tool: Any) -> Any:
    """transformers also takes Python functions, which it describes itself."""
    if not isinstance(tool, dict) or "function" not in tool:
        return tool
    function = tool["function"]
    return tool | {"function": function | {"description": function.get("description") or ""}}


def _short(call_id: object) -> str:
    """Mistral's templates take nine letters or digits."""
    text = str(call_id)
    fits = len(text) == 9 and text.isalnum()
    return text if fits else hashlib.sha256(text.encode()).hexdigest()[:9]


def _says(role: str, content: str = "text") -> Message:
    return {"role": role, "content": content}


def _two_calls(**said: str) -> list[Message]:
    function = {"name": "f", "arguments": {"a": f"said{_MARK}"}}
    ids = "call_of_the_first", "call_of_the_second"
    calls = [{"id": id_, "type": "function", "function": function} for id_ in ids]
    results = [_says("tool") | {"tool_call_id": id_} for id_ in ids]
    return [_says("user"), _says("assistant", "") | {"tool_calls": calls, **said}, *results]
