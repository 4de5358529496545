"""A decode step of requests over several LoRA adapters, beside one of the base model.

    python benchmarks/adapters.py FOLDER_WITH_A_LLAMA_CONFIG

Weights are random. Each adapter is of rank 16, on all seven projections of every layer.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from ferrule import LLM, LoRARequest, SamplingParams

RANK, STEPS = 16, 128


def adapter(folder, config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim") or width // config["num_attention_heads"]
    q, kv = (size * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    attention = {"q": (q, width), "k": (kv, width), "v": (kv, width), "o": (width, q)}
    mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in (attention | mlp).items():
            module = f"model.layers.{layer}.{'mlp' if name in mlp else 'self_attn'}.{name}_proj"
            for half, shape in ("A", (RANK, inputs)), ("B", (outputs, RANK)):
                tensors[f"{module}.lora_{half}.weight"] = (torch.rand(shape) - 0.5).bfloat16() / 16
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK}))
    return LoRARequest(folder.name, 1, folder)


def seconds(llm, loras, context, length):
    prompts = [random.choices(range(1000, 30000), k=context) for _ in loras]
    params, start = SamplingParams(max_tokens=length, ignore_eos=True), time.perf_counter()
    llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
    return time.perf_counter() - start


def report(label, llm, loras):
    runs = [[seconds(llm, loras, 512, n) for n in (1, 1 + STEPS)] for _ in range(3)]
    prompts, whole = (statistics.median(each) for each in zip(*runs, strict=True))
    step = (whole - prompts) / STEPS
    print(f"{label:38} {step * 1e3:6.3f} ms a step, prompts {prompts * 1e3:6.1f} ms", flush=True)


def main(model, folder):
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 10240}
    llm = LLM(model, **options)
    for count in 64, 1:
        report(f"{count} requests, LoRA off", llm, [None] * count)
    del llm
    config = json.loads((model / "config.json").read_text())
    loras = [adapter(folder / str(i), config) for i in range(8)]
    llm = LLM(model, enable_lora=True, **options)
    report("64 requests, 8 adapters", llm, loras * 8)
    report("64 requests, LoRA on but no adapter", llm, [None] * 64)
    report("1 request, 1 adapter", llm, loras[:1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
