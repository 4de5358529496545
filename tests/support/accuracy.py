"""How far 16-bit log-probabilities are from float32's, with both sides fed the same tokens."""

import torch
from transformers import AutoModelForCausalLM


@torch.inference_mode()
def errors(checkpoint, outputs, dtype, device="cpu", attention=None, trim=0.0):
    """Root mean square over every reported log-probability: ferrule's, and transformers' own.

    Each leaves out this share of its largest errors.
    """
    models = [
        AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=each, attn_implementation=attention
        ).to(device)
        for each in (torch.float32, dtype)
    ]
    ours, theirs = [], []
    for output in outputs:
        completion, prompt = output.outputs[0], output.prompt_token_ids
        token_ids = torch.tensor([prompt + completion.token_ids], device=device)
        reported = [*(output.prompt_logprobs or [])[1:], *completion.logprobs]
        logits = (model(token_ids).logits[0, -1 - len(reported) :] for model in models)
        exact, narrow = (each.float().log_softmax(-1).cpu() for each in logits)
        for position, entry in enumerate(reported):
            for token_id, found in (entry or {}).items():
                ours.append(found.logprob - exact[position, token_id])
                theirs.append(narrow[position, token_id] - exact[position, token_id])
    kept = len(ours) - int(trim * len(ours))
    squares = (torch.stack(each).square().sort().values[:kept] for each in (ours, theirs))
    return [each.mean().sqrt().item() for each in squares]
