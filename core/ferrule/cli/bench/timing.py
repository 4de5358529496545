"""What the benchmarks share: random requests, a clock around `LLM.generate`, and some flags."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from ferrule.cli.flags import MODEL_HELP, load
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.sampling_params import SamplingParams

Model = Annotated[str, typer.Option(help=MODEL_HELP)]
InputLen = Annotated[
    int, typer.Option("--input-len", "--random-input-len", min=1, help="Tokens in each prompt.")
]
OutputLen = Annotated[
    int, typer.Option("--output-len", "--random-output-len", min=1, help="Tokens in each answer.")
]
PrefixLen = Annotated[
    int, typer.Option("--prefix-len", "--random-prefix-len", min=0, help="Shared tokens in front.")
]
Samples = Annotated[int, typer.Option("--n", min=1, help="Answers to each prompt.")]
DisableDetokenize = Annotated[
    bool, typer.Option("--disable-detokenize", help="Leave out the making of text.")
]
OutputJson = Annotated[
    Path | None, typer.Option(dir_okay=False, help="Also write the figures to this file.")
]

Lengths = tuple[int, int]
"""The tokens of one request: in, and out."""


class Bench:
    """Prompts are new each time, so that no cache holds an answer."""

    def __init__(self, config: EngineConfig) -> None:
        self._llm = load(config)
        self._limits = self._llm.limits
        self._random = random.Random(config.seed)

    def seconds(self, requests: Sequence[Lengths], shared: int = 0, **sampling: Any) -> float:
        """Times one batch. Its prompts all begin with `shared` more tokens, the same for each."""
        longest, limit = shared + max(map(sum, requests)), self._limits.max_model_len
        if longest > limit:
            raise FerruleError(
                f"a request has {longest} tokens in and out, but max_model_len is {limit}: "
                "raise it, or time shorter requests"
            )
        prefix = self._tokens(shared)
        prompts = [prefix + self._tokens(num_in) for num_in, _ in requests]
        params = [SamplingParams(max_tokens=n, ignore_eos=True, **sampling) for _, n in requests]
        start = perf_counter()
        results = self._llm.generate(prompts, params, use_tqdm=False)
        elapsed = perf_counter() - start
        for answer in (answer for result in results for answer in result.outputs):
            if answer.finish_reason != "length":
                raise FerruleError(
                    f"a request ended early, so no time counts: {answer.stop_reason}"
                )
        return elapsed

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._limits.vocab_size), k=count)


def save(figures: dict[str, Any], path: Path | None) -> None:
    try:
        if path:
            path.write_text(json.dumps(figures, indent=2) + "\n")
    except OSError as error:
        raise FerruleError(f"cannot write {path} ({error.strerror}): give another path") from None
