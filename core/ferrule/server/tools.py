"""A chat's tools: their limits, and the grammar that holds a reply to calls of them."""

import json
import reprlib

from ferrule.errors import FerruleError
from ferrule.frontend.intake import Intake
from ferrule.replies import Layout, Tool
from ferrule.replies.grammar import Otherwise
from ferrule.sampling_params import StructuredOutputsParams
from ferrule.server.job import Chat, Named
from ferrule.tokens.structures import check_schema, enforceable, grammar_source, schema_of
from ferrule.tokens.tokenizer import single_id


def check_tools(chat: Chat) -> None:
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


class Calls:
    """Those that one reply may make, and how it writes them."""

    def __init__(self, chat: Chat, layout: Layout, intake: Intake) -> None:
        self._layout, self._intake, self._functions = layout, intake, chat.tools
        named = chat.tool_choice.name if isinstance(chat.tool_choice, Named) else None
        self.tools = [
            Tool(f["name"], enforceable(f.get("parameters") or {}), bool(f.get("strict")))
            for f in chat.tools
            if named in (None, f["name"])
        ]
        self.is_single = bool(named) or not chat.parallel_calls
        self._are_optional = chat.tool_choice == "auto"

    def notice(self) -> str:
        """For a template that would leave the model to guess at the tools."""
        call = self._layout.spell_call("NAME", '{"PARAMETER": "VALUE"}')
        listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in self._functions)
        return f"You can call these tools:\n{listed}\n\nTo call one, write:\n{call}\n"

    def form(self, asked: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        """What the reply is held to, where the request has `asked` for a form of its own."""
        if not self._are_optional:
            return self._grammar(self.tools, None)
        if not asked:
            return self._grammar(self.tools, "text") if any(t.strict for t in self.tools) else None
        if asked.json is None and not asked.json_object:
            message = "beside tools, structured_outputs must be JSON: or set tool_choice='none'"
            raise FerruleError(message, "structured_outputs")
        return self._grammar(self.tools, schema_of(asked))

    def blame_a_tool(self) -> None:
        """Once the form has been refused: raises for the first tool whose schema is at fault."""
        for tool in self.tools:
            try:
                self._intake.guidance.grammars.check(grammar_source(self._grammar([tool], None)))
            except FerruleError as error:
                message = f"in tools, the parameters of {tool.name!r}: {error}"
                raise FerruleError(message, "tools") from None

    def _grammar(self, tools: list[Tool], otherwise: Otherwise) -> StructuredOutputsParams:
        lark = self._layout.calls_grammar(
            tools, single=self.is_single, otherwise=otherwise, token_id=self._special_id
        )
        return StructuredOutputsParams(grammar=lark)

    def _special_id(self, marker: str) -> int | None:
        found = single_id(self._intake.tokenizer, marker)
        tokens = self._intake.guidance.grammars.tokens
        return found if found is not None and tokens.is_special_token(found) else None
