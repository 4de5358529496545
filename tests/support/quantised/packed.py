"""AWQ and GPTQ: AutoAWQ and AutoGPTQ find the scales, pack and dequantise.

Weights are rounded to the nearest step. Each method's search for better ones is left out, since it
changes nothing in the format.
"""

import json
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
from transformers import GPTQConfig

from tests.support.quantised.libraries import bare_package
from tests.support.quantised.model import calibrate, linear_of, linears, save, tensors_of

# Both are no longer maintained, and these import models that are written for transformers 4.
for _name in ("awq", "awq.models", "auto_gptq", "auto_gptq.quantization"):
    bare_package(_name)

AwqConfig = import_module("awq.models._config").AwqConfig
AwqQuantizer = import_module("awq.quantize.quantizer").AwqQuantizer
AwqLinear = import_module("awq.modules.linear.gemm").WQLinear_GEMM
dequantise_awq = import_module("awq.utils.packing_utils").dequantize_gemm
GptqQuantizer = import_module("auto_gptq.quantization.quantizer").Quantizer
GptqLinear = import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear


def write_awq(model, folder, group_size):
    settings = SimpleNamespace(w_bit=4, group_size=group_size, zero_point=True)
    changed = {}
    for name, layer in linears(model).items():
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, layer.weight.float())
        packed = AwqLinear.from_linear(
            linear_of(rounded, layer.bias), 4, group_size, scales=scales.T, zeros=zeros.T
        )
        model.set_submodule(name, packed)
        restored = dequantise_awq(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size
        )
        changed |= _restored(name, restored.T, packed.bias)
    save(folder, tensors_of(model), AwqConfig(q_group_size=group_size).to_transformers_dict())
    return changed


def write_gptq(model, folder, *, bits=4, group_size=128, sym=True, desc_act=False, format="gptq"):
    """transformers writes the config, since AutoGPTQ's class for it cannot be imported.

    Only GPTQModel writes gptq_v2, and it needs a later torch. Its rule is followed here: the packed
    zeros are one more than v1's.
    """
    config = GPTQConfig(bits, group_size=group_size, sym=sym, desc_act=desc_act, format=format)
    inputs, changed = calibrate(model).inputs, {}
    for name, layer in linears(model).items():
        order = torch.arange(layer.in_features)
        if desc_act:
            order = inputs[name].square().sum(0).argsort(descending=True)
        packed = _pack_gptq(layer, order, config)
        model.set_submodule(name, packed)
        changed |= _restored(name, _gptq_weight(packed), packed.bias)
        if format == "gptq_v2":
            packed.qzeros += sum(1 << shift for shift in range(0, 32, bits))
    save(folder, tensors_of(model), config.to_dict())
    (folder / "quantize_config.json").write_text(json.dumps(config.to_dict()))
    return changed


def _pack_gptq(layer, order, config):
    """Groups are runs of the columns in `order`."""
    rows, columns = layer.weight.shape
    packed = GptqLinear(config.bits, config.group_size, columns, rows, layer.bias is not None)
    groups = layer.weight.float()[:, order].reshape(-1, packed.group_size)
    quantiser = GptqQuantizer()
    quantiser.configure(config.bits, perchannel=True, sym=config.sym)
    quantiser.find_params(groups, weight=True)
    quantiser.scale = quantiser.scale.half().float()
    rounded = quantiser.quantize(groups).view(rows, columns)[:, order.argsort()]
    packed.pack(
        linear_of(rounded, layer.bias),
        quantiser.scale.view(rows, -1),
        quantiser.zero.view(rows, -1),
        (order.argsort() // packed.group_size).int(),
    )
    return packed.half()


def _gptq_weight(packed):
    """The library dequantises only in a product, so this is that with the identity."""
    bias, packed.bias = packed.bias, None
    weight = packed.float()(torch.eye(packed.infeatures)).T
    packed.half().bias = bias
    return weight


def _restored(name, weight, bias):
    """Both formats keep the bias in float16."""
    return {f"{name}.weight": weight} | ({} if bias is None else {f"{name}.bias": bias})


FORMATS = {
    "awq": partial(write_awq, group_size=128),
    "awq-32": partial(write_awq, group_size=32),
    "gptq": write_gptq,
    "gptq-asym": partial(write_gptq, group_size=64, sym=False),
    "gptq-desc-act": partial(write_gptq, group_size=32, desc_act=True),
    "gptq-channel": partial(write_gptq, group_size=-1),
    "gptq-8bit": partial(write_gptq, bits=8),
    "gptq-v2": partial(write_gptq, group_size=64, sym=False, format="gptq_v2"),
}
