"""Random requests for a server, and the times at which they leave."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from ferrule.errors import FerruleError, describe

TOKEN_IDS = range(256)
"""Every vocabulary has these."""

WORDS = """
    the of and to in is that for it as with was on be by at this have from or one had not but what
    all were when we there can an your which their said if do will each about how up out them then
    she many some so these would other into has more her two like him see time could no make than
    first been its who now people my made over did down only way find use may water long little very
"""
"""Each is one token in the usual vocabularies."""


@dataclass
class Traffic:
    """Prompts are token ids, or text if there are `words`. All begin with the same prefix."""

    input_len: int
    output_len: int
    prefix_len: int
    range_ratio: float
    is_chat: bool
    words: Sequence[str] | None
    seed: int

    def bodies(self, count: int) -> list[dict[str, Any]]:
        """A longer list begins with the shorter one."""
        draw = random.Random(self.seed)
        units: Sequence[Any] = self.words or TOKEN_IDS
        prefix = draw.choices(units, k=self.prefix_len)

        def around(length: int) -> int:
            spread = length * self.range_ratio
            return draw.randint(max(1, math.floor(length - spread)), math.ceil(length + spread))

        def body() -> dict[str, Any]:
            tokens = prefix + draw.choices(units, k=around(self.input_len))
            prompt, num_out = " ".join(tokens) if self.words else tokens, around(self.output_len)
            if self.is_chat:
                message = {"role": "user", "content": prompt}
                return {"messages": [message], "max_completion_tokens": num_out}
            return {"prompt": prompt, "max_tokens": num_out}

        return [body() for _ in range(count)]


def arrivals(count: int, rate: float, burstiness: float, seed: int) -> list[float] | None:
    """Seconds from the start, with gamma-distributed gaps. The last is always `count / rate`."""
    if math.isinf(rate):
        return None
    draw, is_even = random.Random(seed), math.isinf(burstiness)
    gaps = (1 if is_even else draw.gammavariate(burstiness, 1) for _ in range(count))
    times = list(accumulate(gaps))
    return [time / (times[-1] or 1) * count / rate for time in times]


def single_token_words(name: str, trust_remote_code: bool) -> list[str]:
    """The words that this tokenizer reads as one token, with a space in front or without."""
    from transformers import AutoTokenizer

    remedy = "name another, or leave out --tokenizer"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise FerruleError(
            f"cannot load the tokenizer of {name} ({describe(error)}): {remedy}"
        ) from error
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = sorted({word for word in map(str.strip, texts) if word.isascii() and word.isalpha()})
    twice = [f"{word} {word}" for word in words]
    tokens = tokenizer(twice, add_special_tokens=False)["input_ids"] if words else []
    if singles := [word for word, ids in zip(words, tokens, strict=True) if len(ids) == 2]:
        return singles
    raise FerruleError(f"the tokenizer of {name} reads no word as one token: {remedy}")
