"""A chat model's reply: parsed into thoughts, text and tool calls, or held to calls by a grammar.

A package adds a way of writing calls by subclassing `ToolFormat`.
"""

from ferrule.replies.cursor import Reading
from ferrule.replies.formats import FALLBACK, choose_format
from ferrule.replies.grammar import calls_grammar
from ferrule.replies.harmony import Harmony
from ferrule.replies.layout import Layout, Stage
from ferrule.replies.parser import ReplyParser
from ferrule.replies.parts import Arguments, Call, Part, Text, Thought, Tool
from ferrule.replies.reader import NotACallError, Reader
from ferrule.replies.tagged import END_THINK, THINK, Tagged
from ferrule.replies.tool_format import ToolFormat

__all__ = [
    "END_THINK",
    "FALLBACK",
    "THINK",
    "Arguments",
    "Call",
    "Harmony",
    "Layout",
    "NotACallError",
    "Part",
    "Reader",
    "Reading",
    "ReplyParser",
    "Stage",
    "Tagged",
    "Text",
    "Thought",
    "Tool",
    "ToolFormat",
    "calls_grammar",
    "choose_format",
]
