"""Compiles grammars, and refuses those that llguidance cannot follow or might not survive."""

import functools
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Set
from typing import Self

import llguidance
import msgspec

from ferrule.errors import FerruleError, describe
from ferrule.protocol import Grammar
from ferrule.tokens import trial
from ferrule.tokens.tokenizer import Tokenizer

_NOT_FOR_USERS = re.compile(r"(?s)\n +\d+ \| .*|\s*Enable 'coerce_one_of'[^\n]*")
"""A listing of the grammar, and advice on an option of the library's."""
_CACHED = 128
_LEXERS = 16
_LEXERS_LIFE = 1024  # in requests
_QUIET = llguidance.LLParserLimits(verbose_errors=False)  # or errors would quote the output

# llguidance recurses along chains of rules, and nothing interrupts it. A grammar that is long
# enough to overflow a stack or to take minutes is first tried in a process of its own.
_HARMLESS_CHARACTERS = 4096
_TRIAL_SECONDS = 10


class Alphabet(msgspec.Struct, frozen=True):
    """The tokens that grammars are written in, in a form that can go to another process."""

    tokenizer_json: str
    size: int
    added_tokens: dict[str, int]
    eos_token_ids: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Set[int]) -> Self:
        if not eos_token_ids:
            raise FerruleError("the model names no end-of-text token")
        size = max(vocab_size, len(tokenizer))
        added = tokenizer.get_added_vocab()
        return cls(tokenizer.backend_tokenizer.to_str(), size, added, sorted(eos_token_ids))


class Grammars:
    """Any thread may compile, and lets the others run meanwhile."""

    def __init__(self, alphabet: Alphabet) -> None:
        self.alphabet = alphabet
        self.tokens = tokens = llguidance.LLTokenizer(
            alphabet.tokenizer_json, alphabet.size, alphabet.eos_token_ids
        )
        self.check = functools.lru_cache(_CACHED)(functools.partial(_check, tokens, alphabet))
        """Raises for a source that cannot be followed."""
        self._compiled = functools.lru_cache(_CACHED)(lambda source, *_: _compile(tokens, source))
        self._turns = itertools.count()

    def prepare(self, grammar: Grammar) -> None:
        """Gives a matcher to a grammar that has passed `check`, here or elsewhere.

        The copies of a matcher share its lexer, which is behind a lock and only ever grows. So
        requests take turns among several, and those are compiled afresh from time to time.
        """
        turn = next(self._turns)
        grammar.matcher = self._compiled(grammar.source, turn % _LEXERS, turn // _LEXERS_LIFE)


def _check(tokens: llguidance.LLTokenizer, alphabet: Alphabet, source: str) -> None:
    if len(source) > _HARMLESS_CHARACTERS:
        command = [sys.executable, "-IS", trial.__file__, *sys.path]
        given = json.dumps([source, alphabet.size, alphabet.added_tokens]).encode()
        try:
            subprocess.run(
                command, input=given, capture_output=True, timeout=_TRIAL_SECONDS, check=True
            )
        except subprocess.TimeoutExpired:
            raise FerruleError(f"it takes over {_TRIAL_SECONDS} s to compile") from None
        except subprocess.CalledProcessError:
            raise FerruleError("its definitions refer to one another too deeply") from None
    _compile(tokens, source)


def _compile(tokens: llguidance.LLTokenizer, source: str) -> llguidance.LLMatcher:
    try:
        matcher = llguidance.LLMatcher(tokens, source, log_level=0, limits=_QUIET)
    except Exception as error:
        raise FerruleError(describe(error)) from None
    matcher.compute_bitmask()  # finds a grammar that allows nothing, and warms every later copy
    if matcher.is_error():
        cause = _NOT_FOR_USERS.sub("", matcher.get_error())
        raise FerruleError(" ".join(cause.split())[:400])
    return matcher
