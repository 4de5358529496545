"""OpenAI's completions."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from ferrule.checks import Count
from ferrule.errors import FerruleError
from ferrule.logprobs import TokenLogprobs
from ferrule.server.answer import Answer, Delta
from ferrule.server.job import Job
from ferrule.server.protocols.base import Unsupported, Writer
from ferrule.server.protocols.openai import ChoicesWriter, Sampled


class CompletionRequest(Sampled, kw_only=True):
    """Completes one prompt or several, as text or as token ids."""

    path: ClassVar[str] = "/v1/completions"

    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: Count | None = 16
    logprobs: int | None = None
    echo: bool | None = False
    prompt_embeds: Unsupported = None
    suffix: Unsupported = None

    def job(self) -> Job:
        prompts: Any = self.prompt
        if isinstance(prompts, str) or isinstance(prompts[0], int):
            prompts = [prompts]
        if self.max_tokens == 0 and not self.echo:
            raise FerruleError("max_tokens=0 gives nothing without echo: raise it", "max_tokens")
        scored = (
            self.logprobs if self.echo and self.prompt_logprobs is None else self.prompt_logprobs
        )
        return self.job_for(
            prompts,
            max_tokens=1 if self.max_tokens == 0 else self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=scored,
        )

    def writer(self, answer: Answer) -> Writer:
        return _Writer(answer, self)


class _Writer(ChoicesWriter):
    def __init__(self, answer: Answer, body: CompletionRequest) -> None:
        super().__init__(answer, body, "cmpl", ("text_completion", "text_completion"))
        self._n, self._only_echoes = body.n or 1, body.max_tokens == 0
        self._echoes = [
            prompt.text
            if prompt.text is not None and not body.truncate_prompt_tokens
            else answer.intake.require_tokenizer().decode(prompt.as_list)
            for prompt in (each.prompt for each in answer.ticket.generations if body.echo)
        ]
        self._offsets: dict[int, int] = {}
        """Of the next token's text, for each choice that has begun."""

    def whole(self, deltas: list[Delta]) -> object:
        return self.reply([self._choice(delta) for delta in deltas])

    def write(self, delta: Delta) -> bytes:
        return self.chunk(self._choice(delta))

    def _choice(self, delta: Delta) -> dict[str, Any]:
        if self._only_echoes:
            self.answer.choices[delta.index].num_tokens = 0
            delta = Delta(delta.index, [], [], delta.logprobs and [], "length")
        text = delta.parts[0].text if delta.parts else ""  # type: ignore[union-attr]
        choice = {
            "index": delta.index,
            "text": text,
            "logprobs": None,
            "finish_reason": delta.ending,
        }
        if delta.index not in self._offsets:
            self._begin(choice, delta)
        elif delta.logprobs is not None:
            self._add_scores(choice, delta.token_ids, delta.logprobs)
        self.add_extras(choice, delta)
        return choice

    def _begin(self, choice: dict[str, Any], delta: Delta) -> None:
        """A choice's first delta brings what was asked for of the prompt."""
        place, self._offsets[delta.index] = delta.index // self._n, 0
        generation = self.answer.ticket.generations[place]
        choice |= self.of_prompt(generation)
        token_ids, rows = [], []
        if self._echoes:
            choice["text"] = self._echoes[place] + choice["text"]
            token_ids, rows = generation.prompt.as_list, generation.completions[0].prompt_logprobs
        if delta.logprobs is not None:
            self._add_scores(choice, token_ids + delta.token_ids, [*rows, *delta.logprobs])

    def _add_scores(
        self, choice: dict[str, Any], token_ids: list[int], rows: Sequence[TokenLogprobs | None]
    ) -> None:
        offset = self._offsets[choice["index"]]
        choice["logprobs"], self._offsets[choice["index"]] = self.scores.of_completion(
            token_ids, rows, offset
        )
