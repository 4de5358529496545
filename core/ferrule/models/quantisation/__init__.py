"""Reads each way of saving a quantised checkpoint as one of the contract's formats."""

from ferrule.checks import read_declared
from ferrule.errors import FerruleError
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.quantisation.compressed import CompressedTensors
from ferrule.models.quantisation.floats import Fp8, Mxfp4
from ferrule.models.quantisation.modelslim import ModelSlim
from ferrule.models.quantisation.packed import Awq, Gptq
from ferrule.models.quantisation.scheme import Scheme

SCHEMES: tuple[type[Scheme], ...] = CompressedTensors, Fp8, Awq, Gptq, Mxfp4, ModelSlim
SPARE = (
    r"\.((input|activation|output|prob_output|deq|[qkv]|kv|kv_cache)_(scale|offset|zero_point)"
    r"|quant_bias|g_idx|weight_(shape|zero_point)|module\.(weight|bias))$"
)
"""Tensors that quantisers save and that may go unread. Most are for static scales of inputs,
whose place is taken by a scale for each token."""


def scheme_of(checkpoint: Checkpoint) -> Scheme | None:
    if not (settings := checkpoint.quantisation):
        return None
    method = str(settings.get("quant_method")).lower().replace("_tensors", "-tensors")
    try:
        if not (cls := next((each for each in SCHEMES if method in each.names), None)):
            known = ", ".join(each.names[0] for each in SCHEMES)
            raise FerruleError(f"quant_method={method!r} is not supported, only {known}")
        scheme = read_declared(cls, {name: x for name, x in settings.items() if x is not None})
        scheme.check()
    except FerruleError as error:
        raise FerruleError(f"in its quantization_config, {error}") from None
    return scheme
