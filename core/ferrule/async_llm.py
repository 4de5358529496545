"""`AsyncLLM`: the engine in a child process, for programs that run on asyncio."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.frontend.adapters import Found
from ferrule.frontend.async_pipeline import AsyncPipeline, Ticket
from ferrule.frontend.chat import Message
from ferrule.frontend.pins import Pins
from ferrule.frontend.prompts import Tokenization
from ferrule.inputs import PromptType, TokensPrompt
from ferrule.lora import LoRARequest
from ferrule.outputs import RequestOutput
from ferrule.protocol import Limits
from ferrule.sampling_params import RequestOutputKind, SamplingParams
from ferrule.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ferrule.process.parcel import Tensors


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
        self._pins = Pins(self._pipeline)
        self._added: dict[int, Found] = {}

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields what `output_kind` asks for. Closing or cancelling it aborts the request."""
        name = uuid.uuid4().hex if request_id is None else request_id
        if name in self._aborts:
            raise FerruleError(f"request_id {name!r} is in use: give each request its own")
        params = sampling_params or self._pipeline.intake.default_params
        tokenization = Tokenization.from_kwargs(tokenization_kwargs)
        aborted = self._aborts[name] = asyncio.Future()
        try:
            ticket = await asyncio.to_thread(
                self._check, prompt, params, priority, tokenization, lora_request
            )
            aborted.add_done_callback(lambda _: self._pipeline.close(ticket))
            (generation,), so_far = ticket.generations, None
            generation.request_id = name
            is_cumulative = params.output_kind == RequestOutputKind.CUMULATIVE
            self._pipeline.open(ticket)
            while so_far is None or not so_far.finished:
                await ticket.news()
                if (finish := generation.completions[0].finish) and finish.field == "lora_path":
                    raise FerruleError(str(finish.detail), finish.field)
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

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads and checks it now, and keeps it until `remove_lora`. Returns whether it was new."""
        found = await asyncio.to_thread(self._pipeline.intake.adapters.find, lora_request)
        await self._pins.pin(found)
        old, self._added[lora_request.adapter_id] = self._added.get(lora_request.adapter_id), found
        if old:
            self._pins.unpin(old)
        return not old or old.adapter != found.adapter

    async def remove_lora(self, lora_id: int) -> bool:
        if found := self._added.pop(lora_id, None):
            self._pins.unpin(found)
        return found is not None

    async def list_loras(self) -> set[int]:
        """Those that `add_lora` keeps."""
        return set(self._added)

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """As `LLM.sleep`. It may "abort" open requests, "wait" for them, or "keep" them."""
        await self._pipeline.sleep(level, mode)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """All of it, or first `["weights"]` and later `["kv_cache"]`."""
        await self._pipeline.wake_up(tags)

    async def is_sleeping(self) -> bool:
        return self._pipeline.condition.is_sleeping

    async def update_weights(
        self, weights: "str | os.PathLike[str] | Tensors | None" = None
    ) -> None:
        """As `LLM.update_weights`. Another thread writes any tensors to a private file."""
        await self._pipeline.update_weights(weights)

    async def start_profile(self) -> None:
        await self._pipeline.do("start_profile")

    async def stop_profile(self) -> None:
        await self._pipeline.do("stop_profile")

    def shutdown(self) -> None:
        """Ends the engine's process. Requests that are open raise `EngineDeadError`."""
        self._pipeline.shutdown()

    def _check(
        self,
        prompt: PromptType,
        params: SamplingParams,
        priority: int,
        tokenization: Tokenization,
        lora: LoRARequest | None,
    ) -> Ticket:
        intake = self._pipeline.intake
        found = None if lora is None else intake.adapters.find(lora)
        generations = intake.check([prompt], [params], [priority], tokenization, loras=[found])
        return Ticket(generations, params.output_kind != RequestOutputKind.FINAL_ONLY)
