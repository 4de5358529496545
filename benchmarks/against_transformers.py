"""Times decoding on the CPU beside transformers' `generate`, and prints a Markdown table.

python benchmarks/against_transformers.py [MODEL]
"""

import functools
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM

from ferrule import LLM, SamplingParams

PROMPT, STEPS, ROUNDS = 32, 64, 5


def ours(llm, prompts, count):
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    llm.generate(prompts.tolist(), params, use_tqdm=False)


def theirs(model, prompts, count):
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **lengths)


def step_ms(generate, batch):
    """The time for STEPS more tokens than one. Prompts are new each time, so none is cached."""
    seconds = []
    for count in 1, 1 + STEPS:
        prompts, start = torch.randint(100, 30_000, (batch, PROMPT)), time.perf_counter()
        generate(prompts, count)
        seconds.append(time.perf_counter() - start)
    return (seconds[1] - seconds[0]) * 1000 / STEPS


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    print("| dtype | Batch | ferrule, ms a step | transformers |\n|---|---|---|---|")
    for dtype in "float32", "bfloat16":
        engines = (
            functools.partial(ours, LLM(name, dtype=dtype, platform="reference")),
            functools.partial(theirs, AutoModelForCausalLM.from_pretrained(name, dtype=dtype)),
        )
        for batch in 1, 8:
            rounds = [[step_ms(engine, batch) for engine in engines] for _ in range(ROUNDS)]
            medians = (f"{statistics.median(times):.1f}" for times in zip(*rounds, strict=True))
            print(f"| {dtype} | {batch} | {' | '.join(medians)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
