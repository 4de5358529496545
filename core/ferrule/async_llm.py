"""`AsyncLLM`: the engine in a child process, for programs that run on asyncio."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

from ferrule.checks import refuse_unless_off
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.frontend.async_pipeline import AsyncPipeline, Ticket
from ferrule.frontend.chat import Message
from ferrule.frontend.prompts import Tokenization
from ferrule.inputs import PromptType, TokensPrompt
from ferrule.outputs import RequestOutput
from ferrule.protocol import Limits
from ferrule.sampling_params import RequestOutputKind, SamplingParams
from ferrule.tokens.tokenizer import Tokenizer


class AsyncEngineArgs(SimpleNamespace):
    """The options of `AsyncLLM`, for programs that start it as vLLM's."""


class AsyncLLM:
    """Takes the options of `LLM`, and returns when the model is ready.

    Its process ends with `shutdown`, with the last reference, or with this process.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._pipeline = AsyncPipeline(EngineConfig.from_options(model=model, **options))
        self._aborts: dict[str, asyncio.Future[None]] = {}
        """By request id. Cancelling one aborts the request, even if it is still being checked."""

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields what `output_kind` asks for. Closing or cancelling it aborts the request."""
        refuse_unless_off("lora_request", lora_request, (None,))
        name = uuid.uuid4().hex if request_id is None else request_id
        if name in self._aborts:
            raise FerruleError(f"request_id {name!r} is in use: give each request its own")
        params = sampling_params or self._pipeline.intake.default_params
        tokenization = Tokenization.from_kwargs(tokenization_kwargs)
        aborted = self._aborts[name] = asyncio.Future()
        try:
            ticket = await asyncio.to_thread(self._check, prompt, params, priority, tokenization)
            aborted.add_done_callback(lambda _: self._pipeline.close(ticket))
            (generation,), so_far = ticket.generations, None
            generation.request_id = name
            is_cumulative = params.output_kind == RequestOutputKind.CUMULATIVE
            self._pipeline.open(ticket)
            while so_far is None or not so_far.finished:
                await ticket.news()
                news = generation.take()
                so_far = so_far.followed_by(news) if so_far and is_cumulative else news
                yield so_far
        finally:
            self._aborts.pop(name).cancel()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each request that is still running yields once more, with the finish reason "abort"."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if aborted := self._aborts.get(name):
                aborted.cancel()

    async def render(self, messages: Sequence[Message], **template_options: Any) -> TokensPrompt:
        """The prompt for a conversation, as `LLM.render` makes it."""
        chats = self._pipeline.intake.chats
        return await asyncio.to_thread(chats.prompt, messages, None, template_options)

    @property
    def limits(self) -> Limits:
        return self._pipeline.intake.limits

    def get_tokenizer(self) -> Tokenizer:
        return self._pipeline.intake.require_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        return self._pipeline.intake.default_params.clone()

    @property
    def errored(self) -> bool:
        return self._pipeline.death is not None

    async def check_health(self) -> None:
        """Raises `EngineDeadError` if the engine is known to be dead."""
        self._pipeline.watch()

    async def reset_prefix_cache(self) -> bool:
        await self._pipeline.do("reset_prefix_cache")
        return True

    async def start_profile(self) -> None:
        await self._pipeline.do("start_profile")

    async def stop_profile(self) -> None:
        await self._pipeline.do("stop_profile")

    def shutdown(self) -> None:
        """Ends the engine's process. Requests that are open raise `EngineDeadError`."""
        self._pipeline.shutdown()

    def _check(
        self, prompt: PromptType, params: SamplingParams, priority: int, tokenization: Tokenization
    ) -> Ticket:
        generations = self._pipeline.intake.check([prompt], [params], [priority], tokenization)
        return Ticket(generations, params.output_kind != RequestOutputKind.FINAL_ONLY)
