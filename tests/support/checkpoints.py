"""Tiny random checkpoints in Hugging Face's format, and ways to alter them."""

import contextlib
import functools
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

BOS, EOS = 1, 2
VOCAB_SIZE = 320
"""The tokenizer has fewer tokens than this, as real ones often do."""

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
WORDS = ["the", "cat", "sat", "on", "mat", "dog"]
"""Each is one token, with or without a space before it. Any other text is a token a byte."""

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def tiny_checkpoint(folder, family="llama", **config_overrides):
    """Saves a seeded float32 model with a tokenizer and a chat template, and returns the folder.

    transformers' own initialisation would hide mistakes: its norm weights are one, its biases zero
    and its attention almost uniform. Here every tensor moves the logits.
    """
    config = AutoConfig.for_model(family, **settings_with(config_overrides))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    corrections = [each for each in model.named_buffers() if "correction" in each[0]]
    for name, parameter in [*model.named_parameters(), *corrections]:
        mean, deviation = _distribution(name, parameter.shape[-1])
        parameter.data.normal_(mean, deviation, generator=generator)
    model.save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return Path(folder)


def settings_with(overrides):
    """An override of `...` leaves the field out."""
    return {name: value for name, value in (SIZES | overrides).items() if value != ...}


def _distribution(name, width):
    if "norm" in name:
        return 1, 0.3
    if name.endswith("correction_bias"):
        return 0, 0.1
    if name.endswith("A_log"):  # from a long memory to a short one
        return -2, 1.5
    if name.endswith(("bias", ".D", "sinks")):
        return 0, 0.3
    gain = 2 if "embed" in name or "lm_head" in name else 1.3
    return 0, gain / width**0.5


@functools.cache
def byte_level_tokenizer():
    """It adds BOS to a text, and so does its template to a conversation."""
    spellings = [space + word for space in ("\u0120", "") for word in WORDS]
    merges = list(dict.fromkeys((s[:n], s[n]) for s in spellings for n in range(1, len(s))))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = ["<pad>", "<s>", "</s>", *alphabet, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


@contextlib.contextmanager
def editing(path):
    """The dictionary in a JSON or safetensors file, which is saved again on leaving."""
    is_json = path.suffix == ".json"
    if is_json:
        content = json.loads(path.read_text())
    else:
        content = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield content
    if is_json:
        path.write_text(json.dumps(content))
    else:
        save_file(content, path)


def trained(model, folder, names=None):
    """A copy in which these tensors, or all, are a little different."""
    shutil.copytree(model, folder)
    tensors, generator = load_file(model / "model.safetensors"), torch.Generator().manual_seed(1)
    for name in names or tensors:
        tensors[name] = tensors[name] * (
            1 + torch.randn(tensors[name].shape, generator=generator) / 4
        )
    save_file(tensors, folder / "model.safetensors")
    return folder
