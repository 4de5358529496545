"""Gathers the tokens of one prompt's samples into text and results."""

from collections.abc import Iterable

import numpy as np

from ferrule.frontend.prompts import Prompt
from ferrule.frontend.stops import StopStrings
from ferrule.logprobs import Logprob, TokenLogprobs
from ferrule.lora import LoRARequest
from ferrule.outputs import CompletionOutput, RequestOutput
from ferrule.protocol import Finish, Ints, Logprobs, Request
from ferrule.tokens.detokenizer import Detokenizer, Vocabulary

LogprobsRow = tuple[list[int], list[float], int]


def rows_of(logprobs: Logprobs) -> Iterable[LogprobsRow]:
    columns = logprobs.token_ids.tolist(), logprobs.values.tolist(), logprobs.ranks.tolist()
    return zip(*columns, strict=True)


class Completion:
    """One sample. It keeps what has come since it was last taken, so a slow reader loses none."""

    def __init__(self, request: Request, vocabulary: Vocabulary | None, names: Vocabulary | None):
        """`vocabulary` makes the text, and `names` the tokens' text in log-probabilities."""
        self.request, params = request, request.params
        self._names = names
        self._detokenizer = Detokenizer(vocabulary) if vocabulary else None
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)
        self._count = 0
        self._cumulative = 0.0
        self._token_ids: list[int] = []
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs | None] = [None]
        self.routes: list[tuple[int, Ints]] = []
        self.num_cached_tokens: int | None = None
        self.finish: Finish | None = None
        self._reported = False

    def add(self, token_id: int, logprobs: LogprobsRow | None, finish: Finish | None) -> None:
        """`finish` is the engine's, which a stop string may overrule."""
        params = self.request.params
        self._count += 1
        self._token_ids.append(token_id)
        if logprobs and params.logprobs is not None:
            self._logprobs.append(self._entry(logprobs, params.logprobs))
            self._cumulative += logprobs[1][0]
        silent = finish and finish.reason == "stop" and not params.include_stop_str_in_output
        if self._detokenizer and not silent:
            self._write(self._detokenizer.add(token_id))
        if finish:
            self.end(finish)

    def add_prompt_logprobs(self, first: int, logprobs: Logprobs) -> None:
        count = self.request.params.prompt_logprobs or 0
        self.prompt_logprobs[first:] = [self._entry(row, count) for row in rows_of(logprobs)]

    def end(self, finish: Finish) -> None:
        if self._detokenizer and not self.finish:
            self._write(self._detokenizer.finish())
            self._pieces.append(self._stops.finish())
        self.finish = self.finish or finish

    def take(self, index: int) -> CompletionOutput | None:
        """What is new since the last call, if anything is."""
        if self._reported or not (self._token_ids or self.finish):
            return None
        output = CompletionOutput(index, "".join(self._pieces), self._token_ids, None, None)
        if self.request.params.logprobs is not None:
            output.cumulative_logprob, output.logprobs = self._cumulative, self._logprobs
        if self.finish:
            output.finish_reason, output.stop_reason = self.finish.reason, self.finish.detail
            output.routed_experts = self._routed_experts() if self.routes else None
            self._reported = True
        self._token_ids, self._pieces, self._logprobs = [], [], []
        return output

    def _routed_experts(self) -> Ints:
        """Where tokens were computed again after a preemption, the first choice stands."""
        known, parts = 0, []
        for first, routes in self.routes:
            parts.append(routes[known - first :])
            known += len(parts[-1])
        return np.concatenate(parts)[: len(self.request.prompt) + self._count - 1]

    def _write(self, piece: str) -> None:
        if self.request.params.stop:
            piece, stop = self._stops.add(piece, self._count > self.request.params.min_tokens)
            if stop is not None:
                self.finish = Finish("stop", stop)
        self._pieces.append(piece)

    def _entry(self, row: LogprobsRow, count: int) -> TokenLogprobs:
        token_ids, values, rank = row
        name = self._names.piece if self._names else None
        return {
            token_id: Logprob(values[i], i or rank, name(token_id) if name else None)
            for i, token_id in enumerate(token_ids[: count + 1])
        }


class Generation:
    """One prompt and its samples."""

    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        completions: list[Completion],
        lora_request: LoRARequest | None = None,
    ) -> None:
        self.request_id, self.prompt, self.completions = request_id, prompt, completions
        self.lora_request, self.num_open = lora_request, len(completions)

    @property
    def requests(self) -> list[Request]:
        return [completion.request for completion in self.completions]

    @property
    def finished(self) -> bool:
        return self.num_open == 0

    def take(self) -> RequestOutput:
        """What is new since the last call: all of it, if this is the first."""
        first = self.completions[0]
        outputs = [
            new for i, completion in enumerate(self.completions) if (new := completion.take(i))
        ]
        scores = None if first.request.params.prompt_logprobs is None else first.prompt_logprobs
        return RequestOutput(
            self.request_id,
            self.prompt.text,
            self.prompt.as_list,
            scores,
            outputs,
            self.finished,
            first.num_cached_tokens,
            lora_request=self.lora_request,
        )
