"""The docs' table of models, from the families and their tests. Run it to rewrite the page."""

import json
import re
from pathlib import Path

import torch
from transformers import AutoConfig

from ferrule.checks import read_declared
from ferrule.models.families import FAMILIES
from ferrule.models.registry import WRAPPERS
from tests.support.checkpoints import settings_with
from tests.support.families import NATIVE, REAL

PAGE = Path(__file__).parents[1] / "docs/models.md"
ON_H100 = {"llama", "mistral", "qwen2", "qwen3"}
"""Those whose tests have passed on that card."""
HEADER = "| `model_type` | Models | Beyond plain attention | Tested against transformers |\n"


def traits(model_type):
    """Of the operations that its rows of the family table build."""
    found = set()
    for row, overrides in NATIVE.items():
        if row.partition("-")[0] == model_type:
            settings = AutoConfig.for_model(model_type, **settings_with(overrides)).to_json_string(
                False
            )
            decoder = read_declared(
                FAMILIES[model_type], json.loads(settings), dtype=torch.float32
            ).decoder()
            for each in decoder.operations():
                found |= {each.interface.__name__, *each.spec.features}
    if "delta" in found:
        found.remove("Recurrent")
    words = {
        "Experts": "experts",
        "LatentAttention": "latent attention",
        "Recurrent": "Mamba 2",
        "delta": "gated delta rule",
        "window": "windows",
        "chunk": "chunks",
        "sinks": "sinks",
        "soft_cap": "soft caps",
    }
    return ", ".join(word for name, word in words.items() if name in found)


def table():
    lines = [HEADER, "|---|---|---|---|\n"]
    for model_type, family in FAMILIES.items():
        names = [model_type, *(outer for outer, inner in WRAPPERS.items() if inner == model_type)]
        real = [name.partition("/")[2] for name, kind in REAL.items() if kind == model_type]
        where = "the CPU and an H100" if model_type in ON_H100 else "the CPU"
        tested = "; ".join([f"Tiny, on {where}", *real])
        cells = (
            ", ".join(f"`{name}`" for name in names),
            family.__doc__.rstrip("."),
            traits(model_type),
            tested,
        )
        lines.append(f"| {' | '.join(cells)} |\n")
    return "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(re.sub(re.escape(HEADER) + r"(\|.*\n)*", table(), PAGE.read_text()))
