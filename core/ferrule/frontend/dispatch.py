"""Hands each step's tokens to the completions that wait for them."""

import itertools
import logging
from typing import NamedTuple

from ferrule.frontend.generation import Completion, Generation, rows_of
from ferrule.frontend.prompts import Prompt
from ferrule.protocol import EngineOutput, Finish, Request
from ferrule.tokens.detokenizer import Vocabulary
from ferrule.tokens.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Inbox = dict[Generation, None]
"""The generations that have news for one reader, as an ordered set."""


class _Route(NamedTuple):
    completion: Completion
    generation: Generation
    inbox: Inbox


class Dispatcher:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        skips = () if tokenizer is None else (False, True)
        self._vocabularies = {skip: Vocabulary(tokenizer, skip) for skip in skips}
        self._routes: dict[int, _Route] = {}
        self._ids = itertools.count()

    def prepare(self, prompt: Prompt, requests: list[Request]) -> Generation:
        params = requests[0].params
        vocabularies = self._vocabularies if params.detokenize else {}
        text, names = vocabularies.get(params.skip_special_tokens), vocabularies.get(False)
        completions = [Completion(request, text, names) for request in requests]
        return Generation(str(next(self._ids)), prompt, completions)

    def open(self, generation: Generation, inbox: Inbox) -> None:
        for completion in generation.completions:
            self._routes[completion.request.id] = _Route(completion, generation, inbox)

    def dispatch(self, output: EngineOutput) -> list[int]:
        """Returns the requests that have ended. Only the frontend knows of a stop string."""
        routes, finished = self._routes, output.finished
        for request_id, count in output.num_cached_tokens.items():
            if (route := routes.get(request_id)) and route.completion.num_cached_tokens is None:
                route.completion.num_cached_tokens = count
        for request_id, (first, scores) in output.prompt_logprobs.items():
            if route := routes.get(request_id):
                route.completion.add_prompt_logprobs(first, scores)

        ended = []
        rows = rows_of(output.logprobs) if output.logprobs else [None] * len(output.token_ids)
        for request_id, token_id, row in zip(
            output.request_ids, output.token_ids, rows, strict=True
        ):
            if route := routes.get(request_id):
                completion, generation, inbox = route
                completion.add(token_id, row, finished.get(request_id))
                inbox[generation] = None
                if completion.finish:
                    ended.append(request_id)
                    self.close(request_id, completion.finish)
        for request_id in finished.keys() & routes.keys():  # failed, and so gave no token
            name, finish = routes[request_id].generation.request_id, finished[request_id]
            logger.error("Request %s ended early: %s", name, finish.detail)
            self.close(request_id, finish)
        return ended

    def close(self, request_id: int, finish: Finish) -> None:
        """Ends a completion for this reason, unless it has one of its own."""
        if route := self._routes.pop(request_id, None):
            route.completion.end(finish)
            route.generation.num_open -= 1
            route.inbox[route.generation] = None

    def close_all(self, finish: Finish) -> None:
        for request_id in list(self._routes):
            self.close(request_id, finish)
