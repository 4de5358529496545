"""The formats that ferrule knows, and the choice among them."""

import json
import re
import secrets
import string
from collections.abc import Sequence
from typing import ClassVar

from ferrule.errors import FerruleError
from ferrule.replies.cursor import Reading
from ferrule.replies.harmony import Harmony
from ferrule.replies.reader import BARE_NAME, NotACallError, Reader
from ferrule.replies.tool_format import ToolFormat


class Hermes(ToolFormat):
    """Hermes and Qwen: `<tool_call>{"name": ..., "arguments": ...}</tool_call>` for each call."""

    names = ("hermes",)
    markers = ("<tool_call>", "</tool_call>")
    opener = "<tool_call>"
    between = "\n<tool_call>"

    @classmethod
    def fits(cls, template: str) -> bool:
        holds_json = re.search(r'"arguments\\?":', template)
        holds_xml = re.search(r"<(function|parameter)[= ]|<arg_key>", template)
        return cls.opener in template and bool(holds_json) and not holds_xml

    def read(self, reader: Reader) -> Reading[None]:
        yield from reader.json_call()
        yield from reader.discard("</tool_call>")

    def spell(self, name: str) -> tuple[str, str]:
        return "\n" + _object_head(name, "arguments"), "}\n</tool_call>"


class Llama3(ToolFormat):
    """`{"name": ..., "parameters": ...}` at the start of the answer, or after a tag."""

    names = ("llama3_json", "llama4_json")
    markers = ("<|python_tag|>",)
    opener = "<|python_tag|>"
    bare = True
    between = "; "

    @classmethod
    def fits(cls, template: str) -> bool:
        signs = ("ipython", '{"name": ', '"parameters": ')
        other_tags = re.search(r"<tool_?call|<function=", template, re.IGNORECASE)
        return all(sign in template for sign in signs) and not other_tags

    def read(self, reader: Reader) -> Reading[None]:
        while True:
            yield from reader.json_call(doubtful=True)
            yield from reader.discard(";")
            if (yield from reader.skip_space()) != "{":
                return

    def spell(self, name: str) -> tuple[str, str]:
        return _object_head(name, "parameters"), "}"


class Mistral(ToolFormat):
    """`[TOOL_CALLS]name[ARGS]{...}` for each call or, in older models, a JSON list of them all."""

    names = ("mistral",)
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    opener = "[TOOL_CALLS]"

    def __init__(self, template: str = "") -> None:
        super().__init__(template)
        self._writes_a_list = "[ARGS]" not in template
        if self._writes_a_list:
            self.before = " [" if "[TOOL_CALLS] [" in template else "["
            self.between, self.after = ", ", "]"
        else:
            self.between = self.opener

    @classmethod
    def fits(cls, template: str) -> bool:
        return cls.opener in template

    def read(self, reader: Reader) -> Reading[None]:
        yield from reader.skip_space()
        if (yield from reader.take("[")):
            yield from self._read_list(reader)
            return
        name = yield from reader.bare_name()
        if (yield from reader.take("[CALL_ID]")):
            yield from reader.bare_name()
        if not (yield from reader.take("[ARGS]")) and (yield from reader.skip_space()) != "{":
            raise NotACallError
        reader.begin_call(name)
        yield from reader.json_arguments()

    def spell(self, name: str) -> tuple[str, str]:
        if self._writes_a_list:
            return _object_head(name, "arguments"), "}"
        return f"{_unquoted(name)}[ARGS]", ""

    def new_call_id(self) -> str:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def _read_list(self, reader: Reader) -> Reading[None]:
        while True:
            yield from reader.json_call()
            yield from reader.discard(",")
            if (yield from reader.skip_space()) != "{":
                yield from reader.discard("]")
                return


# DeepSeek's markers have full-width bars, and a low block for each space.
_CALLS, _END_CALLS, _CALL, _END_CALL, _SEPARATOR = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)


class DeepSeekV31(ToolFormat):
    """A name, a separator and JSON between markers for each call, and markers around them all."""

    names: ClassVar[tuple[str, ...]] = ("deepseek_v31",)
    markers = (_CALLS, _END_CALLS, _CALL, _END_CALL, _SEPARATOR)
    opener = _CALLS
    after = _END_CALLS

    @classmethod
    def fits(cls, template: str) -> bool:
        return _CALLS in template and _SEPARATOR in template and "```json" not in template

    def read(self, reader: Reader) -> Reading[None]:
        yield from reader.expect(_CALL)
        while True:
            first_word = yield from reader.bare_name()
            yield from reader.expect(_SEPARATOR)
            yield from self._read_call(reader, first_word)
            yield from reader.discard(_END_CALL)
            yield from reader.skip_space()
            if not (yield from reader.take(_CALL)):
                yield from reader.discard(_END_CALLS)
                return

    def spell(self, name: str) -> tuple[str, str]:
        return f"{_CALL}{_unquoted(name)}{_SEPARATOR}", _END_CALL

    def _read_call(self, reader: Reader, first_word: str) -> Reading[None]:
        reader.begin_call(first_word)
        yield from reader.json_arguments()


class DeepSeekV3(DeepSeekV31):
    """V3 and R1 write the word "function" first, then the name, and the JSON in a fence."""

    names = ("deepseek_v3",)
    between = "\n"

    @classmethod
    def fits(cls, template: str) -> bool:
        return _CALLS in template and _SEPARATOR in template and "```json" in template

    def spell(self, name: str) -> tuple[str, str]:
        return f"{_CALL}function{_SEPARATOR}{_unquoted(name)}\n```json\n", f"\n```{_END_CALL}"

    def _read_call(self, reader: Reader, first_word: str) -> Reading[None]:
        reader.begin_call((yield from reader.bare_name()))
        yield from reader.discard("```", "json")
        yield from reader.json_arguments()
        yield from reader.discard("```")


FORMATS: tuple[type[ToolFormat], ...] = (Hermes, Llama3, Mistral, DeepSeekV3, DeepSeekV31)
FALLBACK: ToolFormat = Hermes()
"""For calls that are forced on a model whose template fits no format."""


def choose_format(
    name: str, template: str, extra: Sequence[type[ToolFormat]] = ()
) -> ToolFormat | None:
    """The format of that name or, for "auto", the first that fits, if any. `extra` come first.

    Harmony's name gives none, as that is the layout of a whole reply.
    """
    if name in Harmony.names:
        return None
    formats = (*extra, *FORMATS)
    if name == "auto":
        return next((cls(template) for cls in formats if cls.fits(template)), None)
    for cls in formats:
        if name in cls.names:
            return cls(template)
    known = ", ".join(sorted({*Harmony.names, *(each for cls in formats for each in cls.names)}))
    raise FerruleError(f"ferrule has no tool call parser {name!r}: use auto or one of {known}")


def _object_head(name: str, key: str) -> str:
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '


def _unquoted(name: str) -> str:
    if not name or name != name.strip() or not BARE_NAME.fullmatch(name):
        raise FerruleError(
            f"this model cannot write the tool name {name!r}: use letters, digits, '_' and '-'"
        )
    return name
