"""The scales of a quantised KV cache, where a checkpoint has them."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ferrule.backend import AttentionSpec, Weights
from ferrule.errors import FerruleError
from ferrule.models.operation import Source

if TYPE_CHECKING:
    from ferrule.models.stores import Store

# Within an attention module, for keys and for values.
_NAMES = {
    "fp8": ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale"),
    "int8": ("{0}_proj.kv_cache_scale",),
}


def saved_scales(source: Source, spec: AttentionSpec, store: "Store") -> Weights:
    """The source names the module, and gives the order of the elements of a key."""
    for pattern in _NAMES[spec.cache_codes or ""]:
        names = [f"{source.names[0]}.{pattern.format(kind)}" for kind in "kv"]
        if all(name in store.saved_as for name in names):
            keys, values = (_by_channel(name, spec, store) for name in names)
            scales = torch.stack([keys[:, list(source.rows or ())], values])
            return {"cache_scales": scales.to(store.device)}
    return {}


def _by_channel(name: str, spec: AttentionSpec, store: "Store") -> Tensor:
    scales = store.tensor(name).float().flatten()
    if (offsets := name.removesuffix("scale") + "offset") in store.saved_as:
        # The range lies off centre, and a wider one takes it in.
        scales = scales * (1 + store.tensor(offsets).float().flatten().abs() / 127)
    counts = 1, spec.kv_heads, spec.kv_heads * spec.head_size
    if len(scales) not in counts or not (scales.isfinite() & (scales > 0)).all():
        raise FerruleError(
            f"{name} in {store.title} must have a positive number for the layer, for each head "
            "or for each channel"
        )
    return scales.view(min(len(scales), spec.kv_heads), -1).expand(spec.kv_heads, spec.head_size)
