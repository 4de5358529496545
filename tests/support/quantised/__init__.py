"""Tiny quantised checkpoints, each with a twin that holds its weights dequantised.

A twin has the weights alone. It quantises neither activations nor the cache, so a model that does
differs from its twin by that rounding.
"""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support.checkpoints import editing
from tests.support.families import row_checkpoint
from tests.support.quantised import compressed, floats, modelslim, packed
from tests.support.quantised.model import WEIGHTS, open_model, save_tensors, tensors_of

FORMATS = compressed.FORMATS | floats.FORMATS | packed.FORMATS | modelslim.FORMATS
"""A writer takes a model, and a folder that has its config and its tokenizer. It completes the
checkpoint there, and returns those of the model's tensors that it changed, dequantised."""

_WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
SOURCES = {
    "llama": _WIDE,
    "qwen2": _WIDE,
    "phi3": _WIDE,
    "qwen3_moe": _WIDE | {"moe_intermediate_size": 128, "num_experts": 4},
    "gpt_oss": {"hidden_size": 128, "intermediate_size": 96},
    "deepseek_v3": {
        "hidden_size": 256,
        "intermediate_size": 384,
        "moe_intermediate_size": 128,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,  # with the rotary part, a block and a bit, as in the published model
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 32,
    },
}
"""Rows of the family table, with sizes that groups divide. gpt_oss is for mxfp4, and only it."""
CASES = [
    *[(name, row) for name in FORMATS if name != "mxfp4" for row in ("qwen2", "qwen3_moe")],
    *[(name, "deepseek_v3") for name in FORMATS if "block" in name or "modelslim" in name],
    *[(name, "phi3") for name in ("awq", "gptq", "fp8-tensor-static", "ct-w4a16")],
    ("mxfp4", "gpt_oss"),
]


class Pair(NamedTuple):
    quantised: Path
    twin: Path


def source_checkpoint(folder, row, **more):
    return row_checkpoint(folder, row, **SOURCES[row] | more)


def quantised_checkpoint(folder, name, source, dtype=torch.float32):
    """Writes `source` in a format, and its twin, into two folders under `folder`.

    `dtype` is the model's before it is quantised, and so that of what the format leaves alone. The
    twin is float32 whatever it is.
    """
    pair = Pair(Path(folder) / "quantised", Path(folder) / "twin")
    for each, its_dtype in zip(pair, (dtype, torch.float32), strict=True):
        shutil.copytree(source, each, ignore=shutil.ignore_patterns(WEIGHTS))
        with editing(each / "config.json") as config:
            config["dtype"] = str(its_dtype).removeprefix("torch.")
    model = open_model(source, dtype)
    original = {key: each.clone() for key, each in tensors_of(model).items()}
    with torch.no_grad():
        changed = FORMATS[name](model, pair.quantised)
    assert changed and changed.keys() <= original.keys()
    save_tensors(pair.twin, {key: each.float() for key, each in (original | changed).items()})
    return pair
