"""A transformers model that takes a step's tokens as one packed row."""

import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from ferrule.backend import Step
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.choice import Chooser
from ferrule.models.foreign import probe
from ferrule.models.foreign.interfaces import PROBING, RUNNING, Handlers, handling
from ferrule.models.model import Model, Sample, Sizes
from ferrule.models.operation import Operation

logger = logging.getLogger(__name__)

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_SAMPLE_TOKENS = 24
_OWN_ATTENTION = "it does not leave its attention to transformers' attention interface"


class Foreign(Model):
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._options = {"dtype": dtype, "trust_remote_code": config.trust_remote_code}
        self._options |= {"attn_implementation": "eager", "experts_implementation": "eager"}
        try:
            self._config = AutoConfig.from_pretrained(
                checkpoint.folder, trust_remote_code=config.trust_remote_code
            )
            if overrides := config.hf_overrides:
                self._config = type(self._config).from_dict(self._config.to_dict() | overrides)
            with torch.device("meta"):
                outline = AutoModelForCausalLM.from_config(
                    copy.deepcopy(self._config), **self._options
                )
        except Exception as error:
            name, cause = checkpoint.settings.get("model_type"), describe(error).splitlines()[0]
            raise FerruleError(
                f"model_type {name!r} has no family, and transformers cannot build it ({cause})"
            ) from None
        self._bytes = sum(parameter.nbytes for parameter in outline.parameters())
        self.sizes = _sizes(outline, dtype)
        self._attentions: list[Operation] = []
        self._mixtures: dict[Any, Operation] = {}

    @property
    def weight_bytes(self) -> int:
        return self._bytes

    def load(self, config: EngineConfig, checkpoint: Checkpoint, chooser: Chooser) -> None:
        device = chooser.platform.device
        self._model = model = self._read(config, checkpoint).to(device).eval()
        base = getattr(model, "model", model.base_model)
        self._body = getattr(base, "decoder", base)
        generator = torch.Generator().manual_seed(0)
        count = min(_SAMPLE_TOKENS, self.sizes.max_length)
        token_ids = torch.randint(self.sizes.vocab_size, (count,), generator=generator).to(device)
        try:
            self.sample = Sample(token_ids, model(token_ids[None], use_cache=False).logits[0])
            found = self._probe(token_ids[:7])
        except Exception as error:
            cause = error if isinstance(error, FerruleError) else describe(error)
            raise FerruleError(
                f"{checkpoint.name} cannot run on ferrule's cache: {cause}"
            ) from error
        self._attentions, self._mixtures = found.attentions, found.mixtures
        chooser.equip(self.operations())
        for operation, sinks in found.sinks.items():
            operation.kernel.load({"sinks": sinks.detach().to(operation.spec.dtype)})
        for module, operation in self._mixtures.items():
            operation.kernel.load(probe.take_experts(module))
        logger.info(
            "%s has no family of its own here, so transformers' modules run it.", checkpoint.name
        )

    def __call__(self, token_ids: Tensor, steps: Sequence[Step]) -> Tensor:
        attentions = iter(self._attentions)

        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
            operation = next(attentions)
            size: int = operation.kernel.spec.head_size
            heads = [
                x if x.shape[3] == size else F.pad(x, (0, size - x.shape[3])) for x in (q, k, v)
            ]
            qkv = torch.cat([x[0].transpose(0, 1) for x in heads], dim=1).flatten(1)
            mixed = operation(qkv, steps[operation.view]).view(1, len(qkv), -1, size)
            return mixed[..., : v.shape[3]].contiguous()

        # Padding can lie beyond the end of a table of positions.
        positions = steps[0].positions.clamp(max=self.sizes.max_length - 1)
        return self._hidden(token_ids, positions, Handlers(attend, self._experts))[0][0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Whatever the model does after its decoder, for which a stand-in answers."""
        output = self._output(last_hidden_state=hidden[None])
        self._body.forward = lambda *_, **__: output
        try:
            unread = hidden.new_zeros(1, len(hidden), dtype=torch.long)
            return self._model(unread, use_cache=False).logits[0].to(self.sizes.dtype)
        finally:
            del self._body.forward

    def operations(self) -> Iterator[Operation]:
        yield from self._attentions
        yield from self._mixtures.values()

    def _read(self, config: EngineConfig, checkpoint: Checkpoint) -> Any:
        if config.load_format == "dummy":
            return AutoModelForCausalLM.from_config(self._config, **self._options)
        checkpoint.weight_files()
        options = {"config": self._config, "use_safetensors": True, "output_loading_info": True}
        try:
            model, notes = AutoModelForCausalLM.from_pretrained(
                checkpoint.folder, **options, **self._options
            )
        except Exception as error:
            raise FerruleError(f"cannot load {checkpoint.name}: {describe(error)}") from error
        if missing := notes["missing_keys"]:
            raise FerruleError(
                f"{checkpoint.name} has no tensor {min(missing)}, which its config.json calls for: "
                "fetch the checkpoint again, or mend the config"
            )
        return model

    def _probe(self, token_ids: Tensor) -> probe.Probe:
        found, model = probe.Probe(self.sizes.max_length), self._model
        model.config._attn_implementation, model.config._experts_implementation = PROBING, RUNNING
        try:
            output = self._hidden(token_ids, None, Handlers(found.attend, found.experts))
        except (AttributeError, TypeError) as error:  # it has taken the rule for a mask
            raise FerruleError(_OWN_ATTENTION) from error
        if not found.attentions:
            raise FerruleError(_OWN_ATTENTION)
        self._output = type(output)
        model.config._attn_implementation = RUNNING

        def experts(module: Any, x: Tensor, *routing: Tensor) -> Tensor:
            return x if module in found.mixtures else self._experts(module, x, *routing)

        positions = torch.arange(len(token_ids), device=token_ids.device)
        with probe.Habits(len(token_ids)) as habits:
            self.logits(
                self._hidden(token_ids, positions, Handlers(probe.blank_attention, experts))[0][0]
            )
        if habits.counts:
            raise FerruleError("it counts its tokens' positions itself")
        self.capturable = not habits.waits
        return found

    def _hidden(self, token_ids: Tensor, positions: Tensor | None, handlers: Handlers) -> Any:
        named = {} if positions is None else {"position_ids": positions[None].long()}
        with handling(handlers):
            return self._body(input_ids=token_ids[None].long(), use_cache=False, **named)

    def _experts(self, module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if (operation := self._mixtures.get(module)) is None:
            return type(module).forward.__wrapped__(module, x, ids, weights)
        routing = ids.int().contiguous(), weights.float().contiguous()
        return operation(x.contiguous(), *routing, x.new_zeros(x.shape))


def _sizes(outline: Any, dtype: torch.dtype) -> Sizes:
    config = outline.config.get_text_config()
    if unknown := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise FerruleError(f"layer_types has {min(unknown)!r}, which needs a family of its own")
    if not (length := getattr(config, "max_position_embeddings", None)):
        raise FerruleError("it has no max_position_embeddings, so it needs a family of its own")
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # beyond it, one request would change the others
        length = min(length, rope["original_max_position_embeddings"])
    vocab_size, width = outline.get_output_embeddings().weight.shape
    return Sizes(dtype, vocab_size, width, config.num_hidden_layers, length, length)
