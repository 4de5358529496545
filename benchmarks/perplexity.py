"""What quantising while loading, and a quantised cache, cost in perplexity.

    python benchmarks/perplexity.py [MODEL [WINDOWS]]

The text is the language reference that comes with Python, in evenly spaced windows.
"""

import math
import sys
from pydoc_data.topics import topics

from ferrule import LLM, SamplingParams

WINDOW = 1024
SETTINGS = [
    {},
    *({"quantization": codes} for codes in ("fp8", "int8", "int4")),
    *({"kv_cache_dtype": codes} for codes in ("fp8", "int8")),
    {"quantization": "fp8", "kv_cache_dtype": "fp8"},
]


def perplexity(llm, count):
    text = "\n".join(" ".join(topic.split()) for topic in dict.fromkeys(topics.values()))
    token_ids = llm.get_tokenizer().encode(text, verbose=False)
    starts = [i * (len(token_ids) - WINDOW) // count for i in range(count)]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    outputs = llm.generate([token_ids[i : i + WINDOW] for i in starts], params, use_tqdm=False)
    entries = [entry for output in outputs for entry in output.prompt_logprobs[1:]]
    return math.exp(-sum(next(iter(entry.values())).logprob for entry in entries) / len(entries))


def main(model="HuggingFaceTB/SmolLM2-360M-Instruct", count=32):
    plain = None
    for options in SETTINGS:
        # Short steps, so that most keys are read back from the cache.
        sizes = {"max_num_batched_tokens": 512, "kv_cache_memory_bytes": 2**30}
        found = perplexity(LLM(model, max_model_len=2 * WINDOW, **sizes, **options), int(count))
        plain = plain or found
        print(f"{options!s:52} {found:7.3f} {found / plain - 1:+7.2%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
