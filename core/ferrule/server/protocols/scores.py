"""Log-probabilities as OpenAI's APIs write them."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ferrule.errors import FerruleError
from ferrule.logprobs import TokenLogprobs
from ferrule.server.answer import Answer

_LOWEST = -9999.0  # JSON has no infinity


class Scores:
    def __init__(self, answer: Answer, tokens_as_ids: bool) -> None:
        self._intake, self._count = (
            answer.intake,
            answer.ticket.generations[0].requests[0].params.logprobs,
        )
        self._names = None if tokens_as_ids else answer.intake.every_token

    def of_chat(self, rows: list[TokenLogprobs]) -> list[dict[str, Any]]:
        entries = []
        for row in rows:
            chosen, *_ = row
            likeliest = _by_likelihood(row)[: self._count]
            top = [self._entry(token_id, row) for token_id in likeliest]
            entries.append(self._entry(chosen, row) | {"top_logprobs": top})
        return entries

    def of_completion(
        self, token_ids: list[int], rows: Sequence[TokenLogprobs | None], offset: int
    ) -> tuple[dict[str, Any], int]:
        """With the offset of the text that follows. A prompt's first token has no row."""
        tokens = [self._name(token_id) for token_id in token_ids]
        *offsets, end = itertools.accumulate(map(len, tokens), initial=offset)
        pairs = zip(token_ids, rows, strict=True)
        return {
            "tokens": tokens,
            "token_logprobs": [row and _finite(row[token_id].logprob) for token_id, row in pairs],
            "top_logprobs": [row and self._by_name(row) for row in rows],
            "text_offset": offsets,
        }, end

    def _entry(self, token_id: int, row: TokenLogprobs) -> dict[str, Any]:
        name = self._name(token_id)
        data = name.encode()
        if "\ufffd" in name:  # part of a character
            with contextlib.suppress(FerruleError):
                data = self._intake.guidance.grammars.tokens.decode_bytes([token_id])
        return {"token": name, "logprob": _finite(row[token_id].logprob), "bytes": list(data)}

    def _by_name(self, row: TokenLogprobs) -> dict[str, float]:
        """Of tokens with the same text, the likeliest stays."""
        named: dict[str, float] = {}
        for token_id in _by_likelihood(row):
            named.setdefault(self._name(token_id), _finite(row[token_id].logprob))
        return named

    def _name(self, token_id: int) -> str:
        return self._names.piece(token_id) if self._names else f"token_id:{token_id}"


def of_prompt(rows: list[TokenLogprobs | None]) -> list[TokenLogprobs | None]:
    """vLLM's `prompt_logprobs`."""
    return [
        row and {id_: replace(each, logprob=_finite(each.logprob)) for id_, each in row.items()}
        for row in rows
    ]


def _by_likelihood(row: TokenLogprobs) -> list[int]:
    return sorted(row, key=lambda token_id: -row[token_id].logprob)


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST else _LOWEST
