"""Reads a LoRA adapter, as PEFT saves it, into what each adapted layer's slot takes."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from ferrule.checks import Positive, read_declared
from ferrule.errors import FerruleError, describe
from ferrule.lora import ADAPTER_FILES
from ferrule.models.adapted import Adapted
from ferrule.models.quantisation.scheme import matches
from ferrule.models.stores import unwrapped
from ferrule.models.weights import weight_bytes

_OFF: tuple[object, ...] = False, [], {}
_NAME = re.compile(r"(.+)\.lora_([AB])\.weight")
_SPARE_BYTES = 2**30
"""Beyond what would fill a slot, for the parts of a checkpoint that the model does not run."""
Pair = tuple[Tensor, Tensor]


class _Settings(msgspec.Struct):
    peft_type: Literal["LORA"]
    r: Positive = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None
    rank_pattern: dict[str, Positive] | None = None

    aliases: ClassVar[dict[str, str]] = {}
    fixed: ClassVar[dict[str, tuple[object, ...]]] = {
        "bias": ("none",),
        # The other ways, such as PiSSA, change the base model's weights too.
        "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
        "task_type": ("CAUSAL_LM",),
        **dict.fromkeys(("use_dora", "lora_bias", "use_qalora", "use_bdlora"), _OFF),
        **dict.fromkeys(("modules_to_save", "trainable_token_indices", "target_parameters"), _OFF),
        **dict.fromkeys(("layer_replication", "alora_invocation_tokens"), _OFF),
        **dict.fromkeys(("arrow_config", "kasa_config"), _OFF),
    }

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scaling(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter(
    folder: Path, layers: Sequence[Adapted], max_rank: int, spare: str
) -> dict[Adapted, Pair]:
    """`spare` is a pattern for the parts of a checkpoint that the model does not run."""
    settings, pairs = _read_settings(folder / ADAPTER_FILES[0]), {}
    room = sum(weight_bytes(layer.spec) // layer.kernel.spec.slots for layer in layers)
    targets = {module for layer in layers for module in layer.modules}
    for saved_as, (a, b) in _read_pairs(folder / ADAPTER_FILES[1], 4 * room + _SPARE_BYTES).items():
        module, rank = unwrapped(saved_as), settings.rank(saved_as)
        if re.search(spare, module):
            continue
        if module not in targets:
            raise FerruleError(
                f"it changes {module}, but only the projections of this model's layers, outside "
                "its experts and routers, can be adapted: merge it into the model instead"
            )
        if rank > max_rank:
            raise FerruleError(f"{module} has rank {rank}: raise max_lora_rank from {max_rank}")
        if (a.shape[:-1], b.shape[1:]) != ((rank,), (rank,)):
            raise FerruleError(f"{module} is not of the rank {rank} that its config gives")
        pairs[module] = a, b.float() * settings.scaling(saved_as)
    if not pairs:
        raise FerruleError("it has no weights for this model")
    return {layer: _stacked(layer, pairs) for layer in layers}


def _read_settings(path: Path) -> _Settings:
    try:
        saved = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise FerruleError(f"{path.name} cannot be read ({describe(error)})") from None
    return read_declared(_Settings, saved)


def _read_pairs(path: Path, most_bytes: int) -> dict[str, Pair]:
    """The file is read and not mapped, since a trainer may write over it at any time."""
    try:
        if (size := path.stat().st_size) > most_bytes:
            raise FerruleError(f"{path.name} has {size} bytes, too many for max_lora_rank")
        tensors, halves = safetensors.torch.load(path.read_bytes()), {}
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise FerruleError(f"{path.name} is damaged ({describe(error)}): save it again") from None
    for name, tensor in tensors.items():
        if not (match := _NAME.fullmatch(name.removeprefix("base_model.model."))):
            raise FerruleError(f"it has {name}, but only lora_A and lora_B weights are supported")
        halves[match[1], match[2]] = tensor
    modules = dict.fromkeys(module for module, _ in halves)
    for module in modules:
        if not all((module, half) in halves for half in "AB"):
            raise FerruleError(f"{module} needs both lora_A and lora_B")
    return {module: (halves[module, "A"], halves[module, "B"]) for module in modules}


def _stacked(layer: Adapted, pairs: dict[str, Pair]) -> Pair:
    """The ranks of the layer's projections lie side by side, and each has zeros for the others."""
    spec, source = layer.kernel.spec, layer.sources["weight"]
    total, count = source.shape[0] if source.shape else spec.product_width, len(layer.modules)
    downs, ups = [], []
    for module, height in zip(
        layer.modules, source.heights or [total // count] * count, strict=True
    ):
        a, b = pairs.get(module) or (torch.empty(0, spec.in_features), torch.empty(height, 0))
        if (found := (len(b), a.shape[1])) != (height, spec.in_features):
            raise FerruleError(
                f"its {module} is {found}, but the model's is {height, spec.in_features}: it was "
                "made for another model"
            )
        downs.append(a.to(spec.dtype))
        ups.append(b.to(spec.dtype))
    down, up = torch.cat(downs), torch.block_diag(*ups)
    if not (down.isfinite().all() and up.isfinite().all()):
        raise FerruleError(f"the weights for {layer.modules[0]} are not finite in {spec.dtype}")
    return down, (up if source.rows is None else up[list(source.rows)]).T


def _by_pattern(patterns: dict[str, Any] | None, module: str, default: float) -> float:
    found = (x for key, x in (patterns or {}).items() if matches(rf"(.*\.)?({key})$", module))
    return next(found, default)
