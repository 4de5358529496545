"""The floating-point formats that transformers reads with its own code, which makes the twins."""

from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import MXFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.quantised.model import calibrate, linears, save, tensors_of

_BLOCK = 128


def write_tensor_fp8(model, folder, activations):
    """transformers quantises. AutoFP8 is not on PyPI: the names, the config and the scales of the
    inputs are written from what vLLM reads.
    """
    config = FineGrainedFP8Config(weight_block_size=None)
    tensors, changed, inputs = tensors_of(model), {}, calibrate(model).inputs
    for name, layer in linears(model).items():
        tensors[f"{name}.weight"], scale, changed[f"{name}.weight"] = _fp8(layer.weight, config)
        tensors[f"{name}.weight_scale"] = scale.reshape(())
        if activations == "static":
            tensors[f"{name}.input_scale"] = _fp8(inputs[name], config)[1].reshape(())
    settings = {"activation_scheme": activations, "ignored_layers": ["lm_head"]}
    save(folder, tensors, {"quant_method": "fp8", **settings})
    return changed


def write_block_fp8(model, folder, **settings):
    """transformers quantises. The config is DeepSeek-V3's, which names no layer as left alone."""
    config = FineGrainedFP8Config(weight_block_size=(_BLOCK, _BLOCK), **settings)
    tensors, changed = tensors_of(model), {}
    for name, layer in linears(model).items():
        # transformers takes only whole blocks, and zeros change no block's scale.
        rows, columns = layer.weight.shape
        padded = F.pad(layer.weight, (0, -columns % _BLOCK, 0, -rows % _BLOCK))
        weight, scale, restored = _fp8(padded, config)
        tensors[f"{name}.weight"] = weight[:rows, :columns]
        tensors[f"{name}.weight_scale_inv"] = scale.float()
        changed[f"{name}.weight"] = restored[:rows, :columns]
    kept = ("quant_method", "activation_scheme", "weight_block_size")
    save(folder, tensors, {key: getattr(config, key) for key in kept} | {"fmt": "e4m3"} | settings)
    return changed


def write_fbgemm(model, folder):
    """FBGEMM quantises only on a GPU. So transformers does here, with a block for each row, and the
    names and the config are those of Llama 3.1 405B.
    """
    tensors, changed = tensors_of(model), {}
    for name, layer in linears(model).items():
        config = FineGrainedFP8Config(weight_block_size=(1, layer.in_features))
        tensors[f"{name}.weight"], scale, changed[f"{name}.weight"] = _fp8(layer.weight, config)
        tensors[f"{name}.weight_scale"] = scale
    settings = {"activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]}
    save(folder, tensors, {"quant_method": "fbgemm_fp8", **settings})
    return changed


def _fp8(matrix, config):
    """The matrix quantised, its scales, and the matrix dequantised."""
    quantiser = Fp8Quantize(SimpleNamespace(quantization_config=config))
    weight, scale = quantiser.convert({"layer.weight": matrix}).values()
    both = {"weight$": weight, "weight_scale_inv": scale.float()}
    return weight, scale, quantiser.reverse_op.convert(both)["weight"]


def write_mxfp4(model, folder):
    """For gpt-oss. transformers packs only with a kernel from the Hub, so compressed-tensors does,
    whose MXFP4 has the same bits.
    """
    scheme = preset_name_to_scheme("MXFP4A16", ["Linear"])
    tensors, changed = tensors_of(model), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        stack = tensors.pop(name).float().mT
        rows = stack.flatten(0, 1)
        ranges = rows.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=-1)
        scale, _ = calculate_qparams(*ranges, scheme.weights)
        packed = MXFP4PackedCompressor.compress({"weight": rows, "weight_scale": scale}, scheme)
        scales = packed["weight_scale"].unflatten(0, stack.shape[:2])
        blocks = packed["weight_packed"].reshape(*scales.shape, -1)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        changed[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    left = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    save(folder, tensors, Mxfp4Config(left).to_dict())
    return changed


FORMATS = {
    "fp8-tensor-static": partial(write_tensor_fp8, activations="static"),
    "fp8-tensor-dynamic": partial(write_tensor_fp8, activations="dynamic"),
    "fp8-block": write_block_fp8,
    "fp8-block-ue8m0": partial(write_block_fp8, scale_fmt="ue8m0"),
    "fbgemm-fp8": write_fbgemm,
    "mxfp4": write_mxfp4,
}
