"""A step's results on their way from the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from ferrule.backend import Platform, Sampled, TopLogprobs
from ferrule.protocol import Finish, Ints, Logprobs, StepResult
from ferrule.worker.prompt_scores import Span


class Pending:
    """Starts the download at once, since the next step may reuse the tensors."""

    def __init__(
        self,
        platform: Platform,
        sampled: Sampled,
        prompts: list[tuple[Span, TopLogprobs]],
        outputs: list[tuple[int, list[int]]],
        errors: dict[int, Finish],
        routes: Callable[[], dict[int, tuple[int, Ints]]] | None,
    ) -> None:
        """`outputs` has, by index in the step, the lists to which a new token is appended."""

        def download(tensor: Tensor) -> Tensor:
            return tensor.to("cpu", copy=True, non_blocking=platform.pin_memory)

        self._token_ids = download(sampled.token_ids)
        self._logprobs = [download(tensor) for tensor in sampled.logprobs or ()]
        self._prompts = [(span, [download(t) for t in scores]) for span, scores in prompts]
        self._outputs, self._errors, self._routes = outputs, errors, routes
        self._done: torch.Event = platform.module.Event()
        self._done.record()
        self._result: StepResult | None = None

    def wait(self) -> StepResult:
        if self._result is None:
            self._done.synchronize()
            token_ids = self._token_ids.numpy()
            for index, output_ids in self._outputs:
                output_ids.append(max(int(token_ids[index]), 0))
            logprobs = _on_host(self._logprobs) if self._logprobs else None
            prompts = {span.request.id: (span.first, _on_host(t)) for span, t in self._prompts}
            routes = self._routes() if self._routes else {}
            self._result = StepResult(token_ids, logprobs, prompts, self._errors, routes)
        return self._result


def _on_host(tensors: list[Tensor]) -> Logprobs:
    return Logprobs(*(tensor.numpy() for tensor in tensors))
