"""A transformers model that takes a step's tokens as one packed row."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from ferrule.backend import Step
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.choice import Chooser
from ferrule.models.foreign import probe
from ferrule.models.foreign.interfaces import PROBING, RUNNING, Handlers, handling
from ferrule.models.foreign.loader import Loader
from ferrule.models.model import Model, Sample, Update
from ferrule.models.operation import Operation
from ferrule.models.patches import Patched
from ferrule.models.stores import Files, Store

logger = logging.getLogger(__name__)

_SAMPLE_TOKENS = 24
_NEED_A_FAMILY = "quantization", "enable_lora", "cpu_offload_gb"
_INCIDENTAL = "_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"
_OWN_ATTENTION = "it does not leave its attention to transformers' attention interface"


class Foreign(Model):
    notes = (
        "It has no family, so transformers' modules run it. Only loading it shows whether they "
        "can, which kernels they need, and whether graphs can replay them.",
    )

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        asked = {name: getattr(config, name) for name in _NEED_A_FAMILY}
        asked |= {
            "kv_cache_dtype": config.cache_codes,
            "quantization_config": checkpoint.quantisation,
        }
        for name in (name for name in asked if asked[name]):
            raise FerruleError(
                f"{name} is not supported for a model that transformers' modules run"
            )
        self._config, self._settings = config, checkpoint.settings
        self._loader = Loader(config, checkpoint, dtype)
        self.sizes, self._bytes = self._loader.outline()
        self._attentions: list[Operation] = []
        self._mixtures: dict[Any, Operation] = {}

    @property
    def weight_bytes(self) -> int:
        return self._bytes

    def load(self, config: EngineConfig, checkpoint: Checkpoint, chooser: Chooser) -> None:
        device = chooser.platform.device
        self._model = model = self._loader.load().to(device).eval()
        for weight in model.parameters():
            if not weight.untyped_storage().resizable():  # it is a mapping of its file
                weight.data = weight.data.clone()
        base = getattr(model, "model", model.base_model)
        self._body = getattr(base, "language_model", getattr(base, "decoder", base))
        generator = torch.Generator().manual_seed(0)
        count = min(_SAMPLE_TOKENS, self.sizes.max_length)
        token_ids = torch.randint(self.sizes.vocab_size, (count,), generator=generator).to(device)
        try:
            self.sample = self._own_answer(token_ids)
            found = self._probe(token_ids[:7])
        except Exception as error:
            cause = error if isinstance(error, FerruleError) else describe(error)
            raise FerruleError(
                f"{checkpoint.name} cannot run on ferrule's cache: {cause}"
            ) from error
        self._attentions, self._mixtures = found.attentions, found.mixtures
        chooser.equip(self.operations())
        self._sinks = found.sinks
        self._load_sinks()
        for module, operation in self._mixtures.items():
            operation.kernel.load(probe.take_experts(module))
        logger.info(
            "%s has no family of its own here, so transformers' modules run it.", checkpoint.name
        )

    def stage(self, store: Store) -> Update:
        if isinstance(store, Patched):
            raise FerruleError("a model that transformers' modules run is updated from a folder")
        loader = self._loader
        if isinstance(store, Files):
            config = msgspec.structs.replace(self._config, load_format="auto")
            loader = Loader(config, store.checkpoint, self.sizes.dtype)
        new = loader.load()
        if not all(weight.isfinite().all() for weight in new.parameters()):
            raise FerruleError(f"the weights of {store.title} are not finite in {self.sizes.dtype}")
        return Update({self}, lambda: self._copy(new))

    def parts(self) -> dict[Hashable, str]:
        return {self: "a checkpoint"}

    def tensors(self) -> Iterator[Tensor]:
        yield from (weight.data for weight in self._model.parameters())
        yield from (x for each in self.operations() for x in each.kernel.weights.values())

    def outline(self) -> dict[str, object]:
        return {name: value for name, value in self._settings.items() if name not in _INCIDENTAL}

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

    def abridged(self) -> Model:
        return _Rehearsal(self)

    def _copy(self, new: Any) -> None:
        device = next(self._model.parameters()).device
        for name, module in self._model.named_modules():
            if operation := self._mixtures.get(module):
                experts = probe.take_experts(new.get_submodule(name))
                operation.kernel.load({role: x.to(device) for role, x in experts.items()})
        self._model.load_state_dict(new.state_dict())
        self._load_sinks()

    def _load_sinks(self) -> None:
        for operation, sinks in self._sinks.items():
            operation.kernel.load({"sinks": sinks.detach().to(operation.spec.dtype, copy=True)})

    def _own_answer(self, token_ids: Tensor) -> Sample:
        positions = torch.arange(len(token_ids), device=token_ids.device)[None]
        plain, placed = (
            self._model(token_ids[None], use_cache=False, **named).logits[0]
            for named in ({}, {"position_ids": positions})
        )
        if not plain.isfinite().all():
            raise FerruleError("its own logits are not finite: check the weights and the dtype")
        if not torch.allclose(plain, placed, rtol=0.02, atol=0.02):
            raise FerruleError("it does not number positions from zero")
        return Sample(token_ids, plain)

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
            hidden = self._hidden(token_ids, positions, Handlers(probe.blank_attention, experts))
            if habits.counts:
                raise FerruleError("it counts its tokens' positions itself")
            self.logits(hidden[0][0])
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


class _Rehearsal(Foreign):
    """Calls one kernel of each kind on zeros, and none of transformers' modules."""

    def __init__(self, model: Foreign) -> None:
        self.sizes = model.sizes
        self._attentions = list({each.spec: each for each in model._attentions}.values())
        self._mixtures = {each.spec: each for each in model._mixtures.values()}

    def __call__(self, token_ids: Tensor, steps: Sequence[Step]) -> Tensor:
        def zeros(width: int, dtype: torch.dtype = self.sizes.dtype) -> Tensor:
            return token_ids.new_zeros(len(token_ids), width, dtype=dtype)

        for each in self._attentions:
            spec = each.kernel.spec
            each(zeros((spec.heads + 2 * spec.kv_heads) * spec.head_size), steps[each.view])
        for spec in self._mixtures:
            ids = zeros(spec.top_k, torch.int32) + torch.arange(spec.top_k, device=token_ids.device)
            self._experts(spec, zeros(spec.width), ids, zeros(spec.top_k))
        return zeros(self.sizes.width)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden.new_zeros(len(hidden), self.sizes.vocab_size)
