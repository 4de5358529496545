"""What must be known about one way of writing tool calls."""

import secrets
from abc import ABC, abstractmethod
from typing import ClassVar

from ferrule.replies.cursor import Reading
from ferrule.replies.reader import Reader


class ToolFormat(ABC):
    """One way in which models write calls. An instance serves every request, and keeps no state.

    `read` parses calls, and is as lenient as models need. For grammars, `spell` and three strings
    give the one spelling that the model was trained on, which `read` must accept:

        opener  before  CALL  between  CALL  after
    """

    names: ClassVar[tuple[str, ...]]
    """Its names for `--tool-call-parser`."""
    markers: ClassVar[tuple[str, ...]]
    """Strings that it must see, and that tokenizers may treat as special tokens."""
    opener: ClassVar[str]
    """The marker at which calls begin."""
    bare: ClassVar[bool] = False
    """Whether the opener may be left out at the start of the answer. Each call is then one JSON
    object, of a name and "parameters"."""

    before = between = after = ""

    def __init__(self, template: str = "") -> None:
        self.template = template
        """The model's chat template, which tells a format's dialects apart."""

    @classmethod
    @abstractmethod
    def fits(cls, template: str) -> bool:
        """Whether this chat template writes calls this way."""

    @abstractmethod
    def read(self, reader: Reader) -> Reading[None]:
        """Reads what follows an opener: one call or more, and whatever closes them.

        It is a generator over the reader's steps, and may raise `NotACallError` outside a call.
        """

    @abstractmethod
    def spell(self, name: str) -> tuple[str, str]:
        """The text of a call before its JSON arguments, and after them.

        Raises a `FerruleError` for a name that `read` could not get back.
        """

    def new_call_id(self) -> str:
        """A random id that the chat template will accept when the call comes back as history."""
        return f"call_{secrets.token_hex(12)}"
