"""Text from tokens, one token at a time."""

from collections.abc import Set

from ferrule.tokens.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_MAX_CHARACTER_TOKENS = 4
_MAX_PENDING = 16


class Vocabulary:
    """The text that tokens add when they follow other text. Shared by all requests."""

    def __init__(self, tokenizer: Tokenizer, skipped: Set[int] = frozenset()) -> None:
        """The `skipped` tokens have no text."""
        self._tokenizer, self._skipped = tokenizer, skipped
        # SentencePiece drops the space that begins a text, so tokens are decoded after an anchor.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode(self._anchor))
        self._pieces: dict[int, str] = {}

    def piece(self, token_id: int) -> str:
        if (piece := self._pieces.get(token_id)) is None:
            piece = self._pieces[token_id] = self.text([token_id])
        return piece

    def text(self, token_ids: list[int]) -> str:
        return self._decode(self._anchor + token_ids)[self._anchor_length :]

    def _decode(self, token_ids: list[int]) -> str:
        shown = [token_id for token_id in token_ids if token_id not in self._skipped]
        text: str = self._tokenizer.decode(shown, clean_up_tokenization_spaces=False)
        return text


class Detokenizer:
    """Holds back the tokens of a character until it is whole."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._pending: list[int] = []

    def add(self, token_id: int) -> str:
        """The text that this token completes."""
        pending, decode = self._pending, self._vocabulary.text
        text = decode([*pending, token_id]) if pending else self._vocabulary.piece(token_id)
        if not text.endswith(_REPLACEMENT):
            pending.clear()
            return text
        pending.append(token_id)
        if len(pending) > _MAX_PENDING:
            # A run that never ends cleanly is let out in parts, where a cut changes nothing.
            head = decode(pending[:-_MAX_CHARACTER_TOKENS])
            if head + decode(pending[-_MAX_CHARACTER_TOKENS:]) == text:
                del pending[:-_MAX_CHARACTER_TOKENS]
                return head
        return ""

    def finish(self) -> str:
        """The text that is still held back, less any character that was cut short."""
        pending, self._pending = self._pending, []
        return self._vocabulary.text(pending).rstrip(_REPLACEMENT) if pending else ""
