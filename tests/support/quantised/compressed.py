"""compressed-tensors, whose library finds the scales, packs, writes the config and dequantises.

Only the ranges are measured here, which in published checkpoints is llm-compressor's part.
"""

from functools import partial

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import ModelCompressor, decompress_module
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams

from tests.support.quantised.model import calibrate, linears, save_tensors, tensors_of


def write(model, folder, schemes, cache=None):
    seen, layers = calibrate(model), linears(model)
    config = QuantizationConfig(
        config_groups={f"group_{index}": each for index, each in enumerate(schemes)},
        ignore=["lm_head", "re:.*gate$"],
        kv_cache_scheme=cache,
    )
    apply_quantization_config(model, config, show_progress=False)
    for name, layer in layers.items():
        _fit_linear(layer, seen.inputs[name])
    if cache:
        for layer, cached in zip(model.model.layers, seen.cache.layers, strict=True):
            _fit(layer.self_attn, "k", cached.keys.flatten(), cache)
            _fit(layer.self_attn, "v", cached.values.flatten(), cache)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(folder)
    save_tensors(folder, tensors_of(model))
    return {f"{name}.weight": _dequantised(layer) for name, layer in layers.items()}


def _dequantised(layer):
    layer.weight_scale.data = layer.weight_scale.float()  # the result has the scale's dtype
    arguments = layer.quantization_scheme.weights
    if arguments.strategy == "block":  # which decompress_module guesses from shapes, and can miss
        return dequantize(layer.weight, layer.weight_scale, args=arguments)
    decompress_module(layer)
    return layer.weight


def _fit_linear(layer, inputs):
    scheme, weight = layer.quantization_scheme, layer.weight
    if scheme.weights.actorder == "group":
        order = inputs.square().sum(0).argsort(descending=True)
        layer.weight_g_idx.copy_(order.argsort() // scheme.weights.group_size)
        weight = weight[:, order]
    _fit(layer, "weight", _sharing_a_scale(weight, scheme.weights), scheme.weights)
    if scheme.input_activations and not scheme.input_activations.dynamic:
        _fit(layer, "input", inputs.flatten(), scheme.input_activations)


def _sharing_a_scale(weight, arguments):
    """The weight, with the elements of one scale along the last dimension."""
    if arguments.strategy == "tensor":
        return weight.flatten()
    if arguments.strategy != "block":
        return weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    height, width = arguments.block_structure
    padded = F.pad(weight, (0, 0, 0, -len(weight) % height))
    return padded.unfold(0, height, height).unfold(1, width, width).flatten(2)


def _fit(module, role, values, arguments):
    scale, zero = calculate_qparams(*torch.aminmax(values.float(), dim=-1), arguments)
    getattr(module, f"{role}_scale").copy_(scale)
    if not arguments.symmetric:
        getattr(module, f"{role}_zero_point").copy_(zero)


def _scheme(preset, targets=("Linear",), inputs=None, **weights):
    """One of the library's presets, with changes."""
    fields = preset_name_to_scheme(preset, list(targets)).model_dump()
    fields["weights"] |= weights
    return QuantizationScheme(**fields | ({"input_activations": inputs} if inputs else {}))


def _writer(*schemes, cache=None):
    return partial(write, schemes=schemes, cache=cache)


FORMATS = {
    "ct-fp8-tensor-static": _writer(_scheme("FP8")),
    "ct-fp8-channel-dynamic": _writer(_scheme("FP8_DYNAMIC")),
    "ct-fp8-block": _writer(_scheme("FP8_BLOCK")),
    "ct-fp8-kv": _writer(_scheme("FP8"), cache=QuantizationArgs(type="float")),
    "ct-int8-dynamic": _writer(_scheme("W8A8")),
    "ct-int8-static": _writer(_scheme("W8A8", inputs=QuantizationArgs())),
    "ct-int8-static-asym": _writer(_scheme("W8A8", inputs=QuantizationArgs(symmetric=False))),
    "ct-w4a16": _writer(_scheme("W4A16")),
    "ct-w4a16-asym": _writer(_scheme("W4A16_ASYM", group_size=64)),
    "ct-w4a16-actorder": _writer(_scheme("W4A16", group_size=32, actorder="group")),
    "ct-w8a16": _writer(_scheme("W8A16", strategy="channel", group_size=None)),
    "ct-w8a16-group": _writer(_scheme("W8A16", strategy="group", group_size=128)),
    "ct-mixed": _writer(_scheme("W4A16"), _scheme("FP8_DYNAMIC", ["re:.*self_attn.*proj"])),
}
