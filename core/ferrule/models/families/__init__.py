"""Each family maps a checkpoint's config to the blocks of the one decoder.

It declares the fields that it reads, with transformers' defaults. Importing transformers' own
config classes would take longer than all the rest of a worker's start.

A package adds one by subclassing `Dense`, with the other names that are exported here.
"""

from ferrule.models.blocks import Attention, Block, Latent, Mixture, Mlp, Recurrence
from ferrule.models.families import (
    deepseek,
    ernie,
    gemma,
    glm,
    gpt_oss,
    granite,
    hunyuan,
    llama,
    llama4,
    mistral,
    olmoe,
    phi,
    qwen,
    qwen_moe,
    qwen_next,
)
from ferrule.models.families.dense import Dense, Names, path
from ferrule.models.families.sparse import MixtureNames, mixture
from ferrule.models.operation import Operation, Source
from ferrule.models.rope import Rope

__all__ = [
    "FAMILIES",
    "Attention",
    "Block",
    "Dense",
    "Latent",
    "Mixture",
    "MixtureNames",
    "Mlp",
    "Names",
    "Operation",
    "Recurrence",
    "Rope",
    "Source",
    "mixture",
    "path",
]

FAMILIES: dict[str, type[Dense]] = {
    "deepseek_v2": deepseek.DeepseekV2,
    "deepseek_v3": deepseek.DeepseekV3,
    "ernie4_5": ernie.Ernie,
    "ernie4_5_moe": ernie.ErnieMoe,
    "gemma2": gemma.Gemma2,
    "gemma3_text": gemma.Gemma3,
    "glm": glm.Glm,
    "glm4": glm.Glm4,
    "glm4_moe": glm.Glm4Moe,
    "gpt_oss": gpt_oss.GptOss,
    "granite": granite.Granite,
    "granitemoe": granite.GraniteMoe,
    "granitemoehybrid": granite.GraniteHybrid,
    "hunyuan_v1_dense": hunyuan.Hunyuan,
    "hunyuan_v1_moe": hunyuan.HunyuanMoe,
    "llama": llama.Llama,
    "llama4_text": llama4.Llama4,
    "ministral": mistral.Mistral,
    "mistral": mistral.Mistral,
    "mixtral": mistral.Mixtral,
    "olmoe": olmoe.Olmoe,
    "phi3": phi.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen2_moe": qwen_moe.Qwen2Moe,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": qwen_moe.Qwen3Moe,
    "qwen3_next": qwen_next.Qwen3Next,
}
"""By the `model_type` of config.json."""
