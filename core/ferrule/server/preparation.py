"""From a job to the generations that will answer it, and the choices that will read them."""

import functools
from typing import Any

import msgspec
from msgspec.structs import asdict

from ferrule.errors import FerruleError
from ferrule.frontend.generation import Generation
from ferrule.frontend.intake import Intake
from ferrule.frontend.prompts import Tokenization
from ferrule.replies import ReplyParser
from ferrule.sampling_params import SamplingParams, StructuredOutputsParams
from ferrule.server.answer import Choice
from ferrule.server.conversations import Conversations
from ferrule.server.job import MAX_LOGPROBS, MAX_PARAMS_BYTES, MAX_SAMPLES, Chat, Job
from ferrule.tokens.detokenizer import Vocabulary
from ferrule.tokens.tokenizer import single_id, special_ids

Prepared = tuple[list[Generation], list[Choice]]

_ANY_ANSWER = StructuredOutputsParams(regex="(?s:.*)")


class Preparer:
    """Several threads may use it at once."""

    def __init__(self, intake: Intake, conversations: Conversations, max_samples: int) -> None:
        self._intake, self._conversations = intake, conversations
        self._max_samples = min(MAX_SAMPLES, max_samples)
        self._text_keeping = functools.cache(functools.partial(_text_keeping, intake))

    def prepare(self, job: Job) -> Prepared:
        given = {name: value for name, value in job.sampling.items() if value is not None}
        params = SamplingParams(**asdict(self._intake.model_params) | given)
        if isinstance(job.source, Chat):
            return self._for_chat(job, job.source, params)
        prompts = [{"prompt" if isinstance(p, str) else "prompt_token_ids": p} for p in job.source]
        generations = self._check(job, prompts, params, None)
        completions = (each for generation in generations for each in generation.completions)
        return generations, [Choice(index, each) for index, each in enumerate(completions)]

    def _for_chat(self, job: Job, chat: Chat, params: SamplingParams) -> Prepared:
        thoughts, layout = self._intake.guidance.thoughts, self._conversations.layout(chat)
        prompt = self._conversations.prompt(chat, job.tokenization)
        if calls := self._conversations.calls(chat):
            params.structured_outputs = calls.form(params.structured_outputs)
        if thoughts and chat.thought_budget is not None:
            params.thinking_token_budget = chat.thought_budget
        if not layout.heeds_prompt:
            if chat.tools and not calls:
                params.structured_outputs = params.structured_outputs or _ANY_ANSWER
            if chat.thinks is False:
                params.thinking_token_budget = 0
        text = self._text_keeping(*layout.markers, *(layout.call_markers if calls else ()))
        try:
            (generation,) = self._check(job, [prompt], params, text)
        except FerruleError as error:
            if calls and error.field == "structured_outputs":
                calls.blame_a_tool()
            raise

        stage = thoughts.stage_after(generation.prompt.as_list) if thoughts else "off"
        thought_end = thoughts.end_id if thoughts and stage != "off" else None

        def parser() -> ReplyParser | None:
            if calls:
                return ReplyParser(layout, stage, calls.tools, calls.is_single)
            return ReplyParser(layout, stage) if thoughts else None

        samples = enumerate(generation.completions)
        return [generation], [Choice(i, each, parser(), thought_end) for i, each in samples]

    def _check(
        self, job: Job, prompts: list[Any], params: SamplingParams, text: Vocabulary | None
    ) -> list[Generation]:
        _check_size(params, len(prompts) * params.n, self._max_samples)
        generations = self._intake.check(
            [prompt | {"cache_salt": job.cache_salt} for prompt in prompts],
            [params] * len(prompts),
            [job.priority] * len(prompts),
            Tokenization.from_kwargs(job.tokenization),
            text,
            [job.lora] * len(prompts),
        )
        if sum(map(_most_logprobs, generations)) > MAX_LOGPROBS:
            raise FerruleError(
                f"logprobs could come to over {MAX_LOGPROBS} entries: ask for fewer, or lower "
                "max_tokens or n",
                "logprobs",
            )
        return generations


def _text_keeping(intake: Intake, *marks: str) -> Vocabulary:
    """It leaves out special tokens, but not those that a parser looks for."""
    tokenizer = intake.require_tokenizer()
    kept = {single_id(tokenizer, mark) for mark in marks}
    return Vocabulary(tokenizer, special_ids(tokenizer) - kept)


def _check_size(params: SamplingParams, num_samples: int, most: int) -> None:
    if num_samples > most:
        raise FerruleError(
            f"n samples of each prompt make {num_samples}, but {most} is the most", "n"
        )
    if len(msgspec.json.encode(params)) * num_samples > MAX_PARAMS_BYTES:
        sizes = {name: len(msgspec.json.encode(value)) for name, value in asdict(params).items()}
        largest = max(sizes, key=sizes.__getitem__)
        raise FerruleError(
            f"{largest}, counted for each sample, is over {MAX_PARAMS_BYTES} bytes: "
            "shorten it, or ask for fewer samples",
            largest,
        )


def _most_logprobs(generation: Generation) -> int:
    first, length = generation.requests[0], len(generation.prompt.token_ids)
    counts = first.params.prompt_logprobs, first.params.logprobs
    tokens = length, (first.max_length - length) * first.params.n
    return sum(
        (count + 1) * n for count, n in zip(counts, tokens, strict=True) if count is not None
    )
