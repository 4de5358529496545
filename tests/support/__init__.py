"""What the tests share. Only `internals` reaches past ferrule's public interfaces."""

from tests.support.checkpoints import BOS, EOS, VOCAB_SIZE, editing, tiny_checkpoint, trained
from tests.support.driving import (
    cache_bytes,
    complete,
    greedy,
    joined,
    random_prompts,
    scripted,
    start,
)
from tests.support.oracle import Oracle

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

__all__ = [
    "BOS",
    "EOS",
    "SMOL",
    "VOCAB_SIZE",
    "Oracle",
    "cache_bytes",
    "complete",
    "editing",
    "greedy",
    "joined",
    "random_prompts",
    "scripted",
    "start",
    "tiny_checkpoint",
    "trained",
]
