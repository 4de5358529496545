"""Compiles a grammar in a process that may crash or be killed. It starts quickly, as a script."""

import json
import sys
import threading

_STACK_BYTES = 2**21  # no more than any thread has that will meet the grammar


class _Bytes:
    """Has a vocabulary's size and special tokens, and otherwise only spells in bytes."""

    def __init__(self, size: int, special: dict[str, int]) -> None:
        self.tokens = [b""] * size + [bytes([value]) for value in range(256)]
        for text, token_id in special.items():
            self.tokens[token_id] = text.encode()
        self.special_token_ids, self._size = list(special.values()), size
        self.bos_token_id, self.eos_token_id = None, 0

    def __call__(self, text: bytes) -> list[int]:
        return [self._size + value for value in text]


def _compile(source: str, size: int, special: dict[str, int]) -> None:
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    tokens = LLTokenizer(TokenizerWrapper(_Bytes(size, special)), slices=[])
    LLMatcher(tokens, source, log_level=0).compute_bitmask()


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=json.load(sys.stdin)).start()
