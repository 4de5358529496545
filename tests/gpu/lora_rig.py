"""LoRA layers with filled slots, beside their references."""

import dataclasses

import numpy as np
import torch

from ferrule.backend import Adapters, Lora, LoraSpec
from ferrule.backend.linear import LayerSpec
from ferrule.testing.numerics import loaded
from ferrule.worker.adapters import arrange
from ferrule_gpu.lora import GpuLora
from tests.gpu import rig


def spec_over(linear, slots, rank):
    shared = {field.name: getattr(linear, field.name) for field in dataclasses.fields(LayerSpec)}
    return LoraSpec(**shared, slots=slots, rank=rank)


def operations(model):
    """Each of a layer's linear operations, and the widths of the projections that share it."""
    linears, kv = model.linears(), model.kv_heads * model.head_size
    widths = {"qkv": (model.heads * model.head_size, kv, kv), "gate_up": (model.inner,) * 2}
    names = "qkv", "out", "gate_up", "down"
    return {name: (linears[name], widths.get(name, (model.width,))) for name in names}


def mixed(tokens, slots):
    return torch.randint(-1, slots, (tokens,)).tolist()


def adapters_for(slots, count):
    arrays = arrange(np.array(slots, np.int32), count)
    return Adapters._make(torch.tensor(array, device=rig.DEVICE) for array in arrays)


def empty_weights(spec):
    return {
        name: rig.random(*shape, dtype=spec.dtype, mean=1, std=0.3)
        if "norm" in name
        else torch.zeros(shape, dtype=spec.dtype, device=rig.DEVICE)
        for name, shape in spec.weight_shapes.items()
    }


def random_adapter(spec, ranks, widths):
    """Down and up, for projections with these ranks and widths."""
    down = rig.random(sum(ranks), spec.in_features, dtype=spec.dtype, std=spec.in_features**-0.5)
    ups = (rig.random(r, n, std=max(r, 1) ** -0.5) for r, n in zip(ranks, widths, strict=True))
    return down, torch.block_diag(*ups).to(spec.dtype)


class LoraPair:
    def __init__(self, spec, on, ranks, widths=None, kernel=GpuLora):
        """`ranks` has, for each slot, those of its projections."""
        self.spec, weights = spec, empty_weights(spec)
        self.kernel = loaded(kernel, spec, weights, on)
        self.reference = loaded(Lora, dataclasses.replace(spec, dtype=torch.float32), weights, on)
        for slot, own in enumerate(ranks):
            self.fill(slot, *random_adapter(spec, own, widths or [spec.product_width]))

    def fill(self, slot, down, up):
        self.kernel.fill(slot, down, up)
        self.reference.fill(slot, down, up)

    def inputs(self, tokens):
        spec = self.spec
        widths = spec.in_features, spec.product_width, *[spec.out_features] * spec.residual
        return [rig.random(tokens, width, dtype=spec.dtype, std=2) for width in widths]

    def error(self, slots):
        adapters = adapters_for(slots, self.spec.slots)
        x, product, *residual = self.inputs(len(slots))
        wide = (each.float() for each in residual)
        expected = self.reference(x.float(), product.float(), adapters, *wide)
        return rig.error(self.kernel(x, product, adapters, *residual), expected)
