"""What must be known about one way of arranging a whole reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal

from ferrule.replies.grammar import Otherwise
from ferrule.replies.parts import Tool
from ferrule.replies.prose import Parse
from ferrule.replies.reader import Reader

Stage = Literal["off", "possible", "open"]
"""Where a prompt leaves off: past any thought, where one may begin, or inside one."""


class Layout(ABC):
    """How a model sets its thought, its answer and its calls apart. It keeps no state."""

    markers: tuple[str, ...]
    """Strings that its parse must see, and that tokenizers may treat as special tokens."""
    call_markers: tuple[str, ...] = ()
    """More of them, for a reply that may make calls."""
    heeds_prompt: bool = True
    """If not, only a grammar keeps the model from a thought or a call that is not wanted."""

    @abstractmethod
    def parse(self, reader: Reader, stage: Stage) -> Parse:
        """Reads a whole reply. It looks for calls only if the reader has tools on offer."""

    @abstractmethod
    def spell_call(self, name: str, arguments: str) -> str:
        """One call, as the model should write it."""

    @abstractmethod
    def calls_grammar(
        self,
        tools: Sequence[Tool],
        *,
        single: bool,
        otherwise: Otherwise,
        token_id: Callable[[str], int | None],
    ) -> str:
        """Lark text for what follows the thought: calls of these tools, exactly one if `single`.

        `otherwise` is what the model may write instead: nothing, JSON of a schema, or "text", which
        may also lead up to calls. With "text", only the schemas of strict tools bind. `token_id`
        gives a marker's id if it is a special token.
        """
