"""Loads a checkpoint's tokenizer."""

from pathlib import Path
from typing import Any

from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe

Tokenizer = Any
"""One of transformers' tokenizers."""


def load_tokenizer(config: EngineConfig, model_folder: Path, model_type: str) -> Tokenizer:
    from transformers import CONFIG_MAPPING, AutoTokenizer

    name = config.tokenizer or config.model
    remedy = "name another with tokenizer=, or work in token ids with skip_tokenizer_init=True"
    apart = config.tokenizer or config.tokenizer_revision
    # The family alone picks the tokenizer's class. config.json itself may need the overrides.
    is_known = not config.tokenizer and model_type in CONFIG_MAPPING
    family = CONFIG_MAPPING[model_type](name_or_path=name) if is_known else None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name if apart else model_folder,
            config=family,
            revision=config.tokenizer_revision,
            cache_dir=config.download_dir,
            token=config.hf_token,
            trust_remote_code=config.trust_remote_code,
        )
    except Exception as error:
        raise FerruleError(
            f"cannot load the tokenizer of {name} ({describe(error)}): {remedy}"
        ) from error
    # Without its files, transformers makes a tokenizer that has only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise FerruleError(f"{name} has no tokenizer files: {remedy}")
    return tokenizer


def special_ids(tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens that `skip_special_tokens` leaves out of a text."""
    added = tokenizer.added_tokens_decoder
    return frozenset(id_ for id_, token in added.items() if token.special)


def single_id(tokenizer: Tokenizer, text: str) -> int | None:
    """The token that was added to the vocabulary for just this text, if one was."""
    found: int | None = tokenizer.get_added_vocab().get(text)
    return found
