"""The model as quantisation libraries want it, its calibration, and its saving."""

from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, DynamicCache

from tests.support.checkpoints import editing

WEIGHTS = "model.safetensors"


class Expert(nn.Module):
    def __init__(self, gate_up, down, activation):
        super().__init__()
        self.gate_proj, self.up_proj = map(linear_of, gate_up.chunk(2))
        self.down_proj, self.activation = linear_of(down), activation

    def forward(self, x):
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.ModuleList):
    """Linear layers, named as in a checkpoint, in place of transformers' stacked tensors."""

    def forward(self, x, chosen, shares):
        out = torch.zeros_like(x)
        for index, expert in enumerate(self):
            rows, places = torch.where(chosen == index)
            if not len(rows):
                expert(x)  # so that calibration sees something
                continue
            out[rows] += expert(x[rows]) * shares[rows, places, None].to(x.dtype)
        return out


class Calibration(NamedTuple):
    inputs: dict[str, torch.Tensor]
    """Of each linear layer, in float32, a row for each token that reached it."""
    cache: DynamicCache


def linear_of(weight, bias=None):
    linear = nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    linear.weight = nn.Parameter(weight.clone(), requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias.clone(), requires_grad=False)
    return linear


def open_model(source, dtype):
    """Its tensors have the names that they have in the checkpoint."""
    names = load_file(source / WEIGHTS).keys()
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype).requires_grad_(False)
    for name, module in list(model.named_modules()):
        if f"{name}.0.gate_proj.weight" in names:
            matrices = zip(module.gate_up_proj, module.down_proj, strict=True)
            model.set_submodule(name, Experts(Expert(*pair, module.act_fn) for pair in matrices))
    assert tensors_of(model).keys() == names, "transformers renames this family's tensors"
    return model


def linears(model):
    """Those that published checkpoints quantise: all but the head and the routers."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and not name.endswith(("lm_head", "gate", "router"))
    }


def calibrate(model):
    """Runs the unquantised model on seeded tokens."""
    inputs, cache = {}, DynamicCache()

    def recorder(name):
        return lambda _, given: inputs.update({name: given[0].flatten(0, -2).float()})

    hooks = [
        each.register_forward_pre_hook(recorder(name)) for name, each in linears(model).items()
    ]
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (8, 64), generator=generator)
    model(tokens, past_key_values=cache, use_cache=True)
    for hook in hooks:
        hook.remove()
    return Calibration(inputs, cache)


def tensors_of(model):
    tensors = model.state_dict()
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return tensors


def save_tensors(folder, tensors):
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / WEIGHTS, {"format": "pt"})


def save(folder, tensors, settings):
    save_tensors(folder, tensors)
    with editing(folder / "config.json") as config:
        config["quantization_config"] = settings
