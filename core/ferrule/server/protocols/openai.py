"""What OpenAI's chat and completions have in common, with vLLM's extra fields."""

import io
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from msgspec.json import encode

from ferrule.checks import Int64
from ferrule.errors import FerruleError
from ferrule.frontend.generation import Generation
from ferrule.sampling_params import SamplingParams, StructuredOutputsParams
from ferrule.server.answer import Answer, Delta
from ferrule.server.job import MAX_N, Chat, Job, Name, Stop, Stops
from ferrule.server.protocols import scores
from ferrule.server.protocols.base import Generative, Unsupported, Writer, event
from ferrule.server.refusals import Refusal

_MAX_BIAS = 100

_Renamed = Annotated[Any, Meta(description="Refused: use structured_outputs.")]
_Scalar = str | bool | Int64 | float | None


class JsonSchema(Struct):
    schema: dict[str, Any]
    name: str | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Sampled(Generative, kw_only=True):
    """Fields that `SamplingParams` also has pass to it by name, and it checks them."""

    n: Annotated[int, Meta(ge=1, le=MAX_N)] | None = None
    seed: Int64 | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: Stop | Stops | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None

    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: Annotated[list[Name], Meta(max_length=1024)] | None = None
    min_tokens: int | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    vllm_xargs: dict[str, _Scalar | list[_Scalar]] | None = None

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    priority: Int64 = 0
    cache_salt: Annotated[str, Meta(min_length=1, max_length=4096)] | None = None
    request_id: Name | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    best_of: Literal[1] | None = None
    truncation_side: Literal["left"] | None = None
    use_beam_search: Unsupported = None
    guided_choice: _Renamed = None
    guided_grammar: _Renamed = None
    guided_json: _Renamed = None
    guided_regex: _Renamed = None
    kv_transfer_params: Unsupported = None
    logits_processors: Unsupported = None
    logprob_token_ids: Unsupported = None
    repetition_detection: Unsupported = None

    def job_for(self, source: Chat | list[str] | list[list[int]], **sampling: Any) -> Job:
        shared = (
            name for name in SamplingParams.__struct_fields__ if name in Sampled.__struct_fields__
        )
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        biases = (self.logit_bias or {}).items()
        sampling = {name: getattr(self, name) for name in shared} | {
            "stop": [stop for stop in stops if stop],
            "logit_bias": {token: min(max(bias, -_MAX_BIAS), _MAX_BIAS) for token, bias in biases},
            "structured_outputs": self._form(),
            "extra_args": self.vllm_xargs,
            **sampling,
        }
        tokenization = {
            name: value
            for name in ("add_special_tokens", "truncate_prompt_tokens")
            if (value := getattr(self, name)) is not None
        }
        return Job(
            source=source,
            sampling=sampling,
            tokenization=tokenization,
            priority=self.priority,
            cache_salt=self.cache_salt,
            request_id=self.request_id,
        )

    def own_name(self, field: str | None) -> str | None:
        if field == "structured_outputs" and not self.structured_outputs:
            return "response_format" if self._form() else "tools"
        return super().own_name(field)

    def _form(self) -> StructuredOutputsParams | None:
        for form in "choice", "grammar", "json", "regex":
            if getattr(self, name := f"guided_{form}"):
                raise FerruleError(f"{name} has become structured_outputs.{form}: use that", name)
        format = self.response_format
        if not format or format.type == "text":
            return self.structured_outputs
        if self.structured_outputs:
            message = "response_format and structured_outputs cannot both be given"
            raise FerruleError(message, "response_format")
        if format.type == "json_object":
            return StructuredOutputsParams(json_object=True)
        if not format.json_schema:
            raise FerruleError("response_format needs its json_schema", "response_format")
        return StructuredOutputsParams(json=format.json_schema.schema)


class ChoicesWriter(Writer):
    """A reply or a chunk is an envelope around a list of choices."""

    def __init__(self, answer: Answer, body: Sampled, id_prefix: str, kinds: tuple[str, str]):
        """`kinds` are the `object` of a whole reply, and of a chunk."""
        super().__init__(answer)
        options = body.stream_options or StreamOptions()
        self.with_token_ids = bool(body.return_token_ids)
        self._with_usage = bool(options.include_usage)
        self._always_with_usage = bool(options.include_usage and options.continuous_usage_stats)
        as_ids = body.return_tokens_as_token_ids
        self.scores = scores.Scores(answer, answer.tokens_as_ids if as_ids is None else as_ids)
        self._with_prompt_scores = body.prompt_logprobs is not None
        self._envelope = {
            "id": f"{id_prefix}-{answer.id}",
            "object": kinds[bool(body.stream)],
            "created": answer.created,
            "model": answer.model,
        }
        self._head = b'data: %b,"choices":[' % encode(self._envelope)[:-1]

    def reply(
        self, choices: list[dict[str, Any]], more: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        return self._envelope | {"choices": choices, "usage": self._usage()} | (more or {})

    def chunk(self, choice: dict[str, Any], more: dict[str, Any] | None = None) -> bytes:
        if self._always_with_usage:
            return event(self.reply([choice], more))
        if more:
            return event(self._envelope | {"choices": [choice]} | more)
        return b"%b%b]}\n\n" % (self._head, encode(choice))

    def end(self) -> bytes:
        return (event(self.reply([])) if self._with_usage else b"") + b"data: [DONE]\n\n"

    def fail(self, refusal: Refusal) -> bytes:
        return event(refusal.body("")) + b"data: [DONE]\n\n"

    def add_extras(self, choice: dict[str, Any], delta: Delta) -> None:
        """vLLM's."""
        if delta.ending:
            choice["stop_reason"] = delta.stop_reason
        if delta.routed_experts is not None:
            np.save(file := io.BytesIO(), delta.routed_experts.astype(np.int16))
            choice["routed_experts"] = file.getvalue()  # bytes are sent as base64
        if self.with_token_ids:
            choice["token_ids"] = delta.token_ids

    def of_prompt(self, generation: Generation) -> dict[str, Any]:
        """vLLM's extras that are sent once."""
        fields: dict[str, Any] = {}
        if self._with_prompt_scores:
            fields["prompt_logprobs"] = scores.of_prompt(generation.completions[0].prompt_logprobs)
        if self.with_token_ids:
            fields["prompt_token_ids"] = generation.prompt.as_list
        return fields

    def _usage(self) -> dict[str, Any]:
        usage = self.answer.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.thought_tokens},
        }
