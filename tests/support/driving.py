"""Short ways to start an `LLM`, make its requests and read its answers."""

import random

from transformers import AutoConfig

from ferrule import LLM, AdapterLogitsProcessor, SamplingParams
from tests.support.checkpoints import EOS, VOCAB_SIZE


class Script(AdapterLogitsProcessor):
    """Makes the model say the tokens that `scripted` asks for, unless one is forbidden."""

    def new_req_logits_processor(self, params):
        script = (params.extra_args or {}).get("script")

        def follow(output_ids, logits):
            if len(output_ids) < len(script):
                logits[script[len(output_ids)]] += 1000
            return logits

        return follow if script else None


def start(model, **options):
    defaults = {"platform": "reference", "dtype": "float32", "logits_processors": [Script]}
    return LLM(model, **defaults | options)


def cache_bytes(model, num_tokens):
    """The size of a float32 KV cache that holds this many tokens."""
    config = AutoConfig.from_pretrained(model)
    return num_tokens * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 8


def greedy(max_tokens=16, **params):
    defaults = {"temperature": 0, "ignore_eos": True, "logprobs": 2}
    return SamplingParams(max_tokens=max_tokens, **defaults | params)


def scripted(token_ids, **params):
    defaults = {"temperature": 0, "max_tokens": len(token_ids)}
    return SamplingParams(extra_args={"script": token_ids}, **defaults | params)


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(EOS + 1, VOCAB_SIZE), k=length) for length in lengths]


def complete(llm, params, prompt="the cat sat on"):
    """The only completion of one prompt."""
    (output,) = llm.generate(prompt, params, use_tqdm=False)
    (completion,) = output.outputs
    return completion


def joined(deltas):
    """What `generate` would have returned, from all that `stream` yielded."""
    outputs = {}
    for delta in deltas:
        if old := outputs.get(delta.request_id):
            ended = {each.index for each in old.outputs if each.finished()}
            assert ended.isdisjoint(each.index for each in delta.outputs), (
                "it went on after its end"
            )
        outputs[delta.request_id] = old.followed_by(delta) if old else delta
    return [outputs[id_] for id_ in sorted(outputs, key=int)]
