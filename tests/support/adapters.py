"""LoRA adapters that PEFT writes, and PEFT as their judge."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from ferrule import LoRARequest
from tests.support.oracle import Oracle


def adapter(folder, model, seed=0, **settings):
    """It changes the output plainly. By default it is of rank 8, on every projection."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | settings)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
    return LoRARequest(folder.name, 1 + seed, folder)


def adapted_oracle(model, request):
    oracle = Oracle(model)
    if request:
        oracle.model = PeftModel.from_pretrained(oracle.model, request.path)
    return oracle
