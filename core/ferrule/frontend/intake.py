"""From what a caller asks for to generations, checked and ready for any engine."""

import itertools
from collections.abc import Sequence

import msgspec

from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.frontend import requests
from ferrule.frontend.adapters import AdapterFinder, Found
from ferrule.frontend.chat import Chats
from ferrule.frontend.generation import Completion, Generation
from ferrule.frontend.guidance import Guidance
from ferrule.frontend.prompts import PromptReader, Tokenization
from ferrule.models.checkpoint import Checkpoint
from ferrule.processors import AdapterLogitsProcessor
from ferrule.protocol import Limits
from ferrule.sampling_params import SamplingParams
from ferrule.tokens.detokenizer import Vocabulary
from ferrule.tokens.tokenizer import Tokenizer, load_tokenizer, special_ids


class ModelText:
    """What a checkpoint says about text. It is read before the weights, to fail early."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.default_params = requests.default_params(config, checkpoint.generation)
        self.tokenizer: Tokenizer | None = None
        if not config.skip_tokenizer_init:
            family = checkpoint.settings["model_type"]
            self.tokenizer = load_tokenizer(config, checkpoint.folder, family)
        settings, inner = checkpoint.settings, checkpoint.settings.get("text_config")
        if isinstance(inner, dict) and settings.get("eos_token_id") is None:
            settings = inner
        self.eos = requests.eos_token_ids(self.tokenizer, settings, checkpoint.generation)


class Intake:
    """Several threads may use it at once."""

    def __init__(
        self,
        config: EngineConfig,
        text: ModelText,
        limits: Limits,
        processors: Sequence[type[AdapterLogitsProcessor]],
    ) -> None:
        self.tokenizer = tokenizer = text.tokenizer
        self.limits, self.model_params = limits, text.default_params
        cut_off = self.model_params.max_tokens or SamplingParams().max_tokens
        self.default_params = msgspec.structs.replace(self.model_params, max_tokens=cut_off)
        """For a call from Python that brings none."""
        eos = frozenset(id_ for id_ in text.eos if 0 <= id_ < limits.vocab_size)
        self.prompts = PromptReader(tokenizer, limits)
        self.adapters = AdapterFinder(config)
        self.chats = Chats(self.prompts)
        self.guidance = Guidance(tokenizer, config.reasoning_parser, limits.vocab_size, eos)
        self._maker = requests.RequestMaker(
            config, limits, tokenizer, eos, processors, self.guidance
        )
        self._ids = itertools.count()
        self.every_token = self._plain_text = None
        if tokenizer is not None:
            self.every_token = Vocabulary(tokenizer)
            self._plain_text = Vocabulary(tokenizer, special_ids(tokenizer))

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise FerruleError("with skip_tokenizer_init there is no tokenizer")
        return self.tokenizer

    def check(
        self,
        prompts: Sequence[object],
        params: Sequence[SamplingParams],
        priorities: Sequence[int],
        tokenization: Tokenization,
        reply_text: Vocabulary | None = None,
        loras: Sequence[Found | None] = (),
    ) -> list[Generation]:
        """Checks every request before any runs, so that a bad one leaves nothing half begun.

        `reply_text` is for answers that will be parsed as a chat's replies, and keeps their marks.
        """
        generations = []
        for index, given in enumerate(prompts):
            named, adapter = (loras and loras[index]) or (None, None)
            try:
                prompt = self.prompts.read(given, tokenization)
                samples = self._maker.make(
                    prompt, params[index], priorities[index], bool(reply_text), adapter
                )
            except FerruleError as error:
                place = f"prompt {index}: " if len(prompts) > 1 else ""
                raise FerruleError(f"{place}{error}", error.field) from None
            text = names = self.every_token if params[index].detokenize else None
            if text and params[index].skip_special_tokens:
                text = reply_text or self._plain_text
            completions = [Completion(request, text, names) for request in samples]
            generations.append(Generation(str(next(self._ids)), prompt, completions, named))
        return generations
