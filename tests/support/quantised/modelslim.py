"""Ascend's W8A8: msModelSlim finds the scales, quantises, writes every file and dequantises.

It saves a static layer's `deq_scale` as float32 for a bfloat16 model, and as int64 for any other.
The twin has such a layer's bias as it was, and `quant_bias` has it to the nearest `deq_scale`.
"""

import shutil
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

from torch import nn

from tests.support.quantised.libraries import bare_package
from tests.support.quantised.model import calibrate, linears

# Its `__init__` would replace pydantic's BaseModel for the whole process.
_package = bare_package("msmodelslim")
_package.OLD_PACKAGE_NAME, _package.NEW_PACKAGE_NAME = "modelslim", "msmodelslim"
_package.logger = import_module("msmodelslim.utils.logging").logger
bare_package("ascend_utils")

dequantise = import_module("msmodelslim.ir.api").dequantize
quantisers = import_module("msmodelslim.core.quantizer.linear")
saving = import_module("msmodelslim.core.quant_service.modelslim_v1.save.ascendv1")

_INT8 = {"dtype": "int8", "method": "minmax"}
_WEIGHTS = _INT8 | {"scope": "per_channel", "symmetric": True}
_STATIC = _INT8 | {"scope": "per_tensor", "symmetric": False}
_DYNAMIC = _INT8 | {"scope": "per_token", "symmetric": True}


class _Adapter(saving.IModel, saving.AscendV1GlobalModelDtypeInterface):
    model_type, model_path, trust_remote_code = "tiny", None, False

    def __init__(self, folder, dtype):
        self.model_path, self._dtype = folder, dtype

    def get_global_model_torch_dtype(self):
        return self._dtype


def write(model, folder, attention, mlp):
    """`attention` and `mlp` say how the inputs of those layers are quantised."""
    dtype, inputs, changed = model.dtype, calibrate(model).inputs, {}
    for name, layer in linears(model).items():
        act = attention if "self_attn" in name else mlp
        quantiser = quantisers.LinearQuantizer(quantisers.LinearQConfig(act=act, weight=_WEIGHTS))
        quantiser.setup(layer.float())
        quantiser(inputs[name])
        model.set_submodule(name, quantiser.deploy())
        weights = quantiser.weight_quantizer
        restored = dequantise(weights.get_q_storage().T, weights.get_q_param()).T
        changed[f"{name}.weight"] = restored.value
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):  # it saves parameters, and this is a buffer
            module.e_score_correction_bias = nn.Parameter(module.e_score_correction_bias)
    with tempfile.TemporaryDirectory() as scratch:  # it copies the settings from another folder
        settings = Path(shutil.move(folder, scratch))
        config = saving.AscendV1Config(save_directory=str(folder))
        saving.AscendV1Saver(model, config, _Adapter(settings, dtype)).post_run()
    return changed


FORMATS = {
    "modelslim-static": partial(write, attention=_STATIC, mlp=_STATIC),
    "modelslim-dynamic": partial(write, attention=_DYNAMIC, mlp=_DYNAMIC),
    "modelslim-mixed": partial(write, attention=_STATIC, mlp=_DYNAMIC),
}
