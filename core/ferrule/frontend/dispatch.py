"""Hands each step's tokens to the completions that wait for them."""

import logging
from typing import NamedTuple

from ferrule.frontend.generation import Completion, Generation, rows_of
from ferrule.protocol import EngineOutput, Finish

logger = logging.getLogger(__name__)

Inbox = dict[Generation, None]
"""The generations that have news for one reader, as an ordered set."""


class _Route(NamedTuple):
    completion: Completion
    generation: Generation
    inbox: Inbox


class Dispatcher:
    def __init__(self) -> None:
        self._routes: dict[int, _Route] = {}

    def open(self, generation: Generation, inbox: Inbox) -> None:
        for completion in generation.completions:
            self._routes[completion.request.id] = _Route(completion, generation, inbox)

    def dispatch(self, output: EngineOutput) -> list[int]:
        """Returns the requests that met a stop string, which the engine knows nothing of."""
        routes, finished = self._routes, output.finished
        for request_id, count in output.num_cached_tokens.items():
            if (route := routes.get(request_id)) and route.completion.num_cached_tokens is None:
                route.completion.num_cached_tokens = count
        for request_id, (first, scores) in output.prompt_logprobs.items():
            if route := routes.get(request_id):
                route.completion.add_prompt_logprobs(first, scores)
        for request_id, experts in output.routes.items():
            if route := routes.get(request_id):
                route.completion.routes.append(experts)

        stopped = []
        rows = rows_of(output.logprobs) if output.logprobs else [None] * len(output.token_ids)
        for request_id, token_id, row in zip(
            output.request_ids, output.token_ids, rows, strict=True
        ):
            if route := routes.get(request_id):
                completion, generation, inbox = route
                completion.add(token_id, row, finished.get(request_id))
                inbox[generation] = None
                if completion.finish:
                    self.close(request_id, completion.finish)
                    if request_id not in finished:
                        stopped.append(request_id)
        for request_id in finished.keys() & routes.keys():  # failed, and so gave no token
            name, finish = routes[request_id].generation.request_id, finished[request_id]
            logger.error("Request %s ended early: %s", name, finish.detail)
            self.close(request_id, finish)
        return stopped

    def close(self, request_id: int, finish: Finish) -> None:
        """Ends a completion for this reason, unless it has one of its own."""
        if route := self._routes.pop(request_id, None):
            route.completion.end(finish)
            route.generation.num_open -= 1
            route.inbox[route.generation] = None

    def close_all(self, finish: Finish) -> None:
        for request_id in list(self._routes):
            self.close(request_id, finish)
