"""`LLM`: the engine in the caller's process, with vLLM's interface."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from ferrule.checks import refuse_unless_off
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.frontend.chat import Message
from ferrule.frontend.generation import Generation
from ferrule.frontend.pipeline import Pipeline
from ferrule.frontend.prompts import Tokenization, as_batch
from ferrule.inputs import PromptType, TokensPrompt
from ferrule.lora import LoRARequest
from ferrule.outputs import RequestOutput
from ferrule.progress import Progress
from ferrule.protocol import Limits
from ferrule.sampling_params import SamplingParams
from ferrule.tokens.tokenizer import Tokenizer
from ferrule.worker.custody import NewWeights

T = TypeVar("T")
Prompts = PromptType | Sequence[PromptType]
Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model, loaded and ready. `options` are the fields of `ferrule.config.EngineConfig`.

    The device's memory is given back when the last reference goes.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._pipeline = Pipeline(EngineConfig.from_options(model=model, **options))
        weakref.finalize(self, self._pipeline.executor.close).atexit = False

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Loras = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Completes each prompt, and returns the results in the same order."""
        generations = self._check(
            prompts, sampling_params, lora_request, priority, tokenization_kwargs
        )
        news = self._pipeline.run(generations)
        finished = (generation for generation in news if generation.finished)
        if use_tqdm:
            bar = use_tqdm if callable(use_tqdm) else Progress
            finished = bar(finished, total=len(generations), desc="Processed prompts")
        with contextlib.closing(news):
            for _ in finished:
                pass
        return [generation.take() for generation in generations]

    def stream(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        lora_request: Loras = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[RequestOutput]:
        """Like `generate`, but yields what is new as it comes. Closing the iterator aborts."""
        return self._deltas(
            self._check(prompts, sampling_params, lora_request, priority, tokenization_kwargs)
        )

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: Loras = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them."""
        refuse_unless_off("mm_processor_kwargs", mm_processor_kwargs, (None, {}))
        if chat_template_content_format not in ("auto", "string"):
            raise FerruleError("chat_template_content_format can only be 'auto' or 'string'")
        options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            **(chat_template_kwargs or {}),
        }
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list)
        conversations: Any = messages if several else [messages]
        prompts = [self.render(each, tokenization_kwargs, **options) for each in conversations]
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            tokenization_kwargs=tokenization_kwargs,
        )

    def render(
        self,
        messages: Sequence[Message],
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **template_options: Any,
    ) -> TokensPrompt:
        """The prompt that `chat` makes of one conversation, for `generate` or `stream`."""
        return self._pipeline.intake.chats.prompt(messages, tokenization_kwargs, template_options)

    @property
    def limits(self) -> Limits:
        """The sizes that the engine settled on, such as `max_model_len`."""
        return self._pipeline.executor.limits

    def get_tokenizer(self) -> Tokenizer:
        return self._pipeline.intake.require_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request without parameters uses: the checkpoint's generation config."""
        return self._pipeline.intake.default_params.clone()

    def reset_prefix_cache(self) -> bool:
        self._pipeline.reset_prefix_cache()
        return True

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Frees the device's memory, and aborts any open streams.

        Level 1 keeps the weights on the host. Level 2 is for when they are about to be replaced.
        """
        refuse_unless_off("mode", mode, ("abort",))
        self._pipeline.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """All of it, or first `["weights"]` and later `["kv_cache"]`."""
        self._pipeline.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._pipeline.executor.worker.is_sleeping

    def update_weights(self, weights: NewWeights | Iterable[tuple[str, Tensor]] = None) -> None:
        """From a checkpoint, from tensors with a checkpoint's names, or from the last checkpoint.

        They are checked first, so an error in them leaves the old ones serving.
        """
        self._pipeline.update_weights(weights)

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """Only vLLM's "reload_weights", which is `update_weights` here."""
        refuse_unless_off("method", method, ("reload_weights",))
        named = dict(zip(("weights_iterator", "weights_path"), args, strict=False), **kwargs or {})
        refuse_unless_off("is_checkpoint_format", named.get("is_checkpoint_format"), (None, True))
        tensors = named.get("weights_iterator")
        self.update_weights(named.get("weights_path") if tensors is None else tensors)
        return [None]

    def start_profile(self) -> None:
        """Traces all that follows, into the folder that `profiler_config` names."""
        self._pipeline.executor.profiler.start()

    def stop_profile(self) -> None:
        self._pipeline.executor.profiler.stop()

    def _check(
        self,
        prompts: Prompts,
        params: Params,
        loras: Loras,
        priority: Sequence[int] | None,
        tokenization: Mapping[str, Any] | None,
    ) -> list[Generation]:
        batch = as_batch(prompts)
        default = self._pipeline.intake.default_params
        named = _one_each("lora_request", loras, len(batch))
        found = {id(each): each for each in named if each is not None}
        adapters = {key: self._pipeline.intake.adapters.find(each) for key, each in found.items()}
        return self._pipeline.intake.check(
            batch,
            _one_each("sampling_params", default if params is None else params, len(batch)),
            _one_each("priority", 0 if priority is None else priority, len(batch)),
            Tokenization.from_kwargs(tokenization),
            loras=[adapters.get(id(each)) for each in named],
        )

    def _deltas(self, generations: list[Generation]) -> Iterator[RequestOutput]:
        with contextlib.closing(self._pipeline.run(generations)) as news:
            for generation in news:
                if (output := self._pipeline.take(generation)).outputs:
                    yield output


def _one_each(name: str, given: T | Sequence[T], count: int) -> Sequence[T]:
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [given] * count
    if len(given) != count:
        raise FerruleError(f"there are {count} prompts, but {name} has {len(given)} entries")
    return given
