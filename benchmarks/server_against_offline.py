"""What HTTP costs: the `mixed` workload and the first token, offline and through the server.

    python benchmarks/server_against_offline.py MODEL

MODEL needs a config and a tokenizer. Its weights are random.
"""

import random
import statistics
import sys
import time

from servers import serving

from ferrule import LLM, SamplingParams

tokens = random.Random(0)


def requests(ins, outs):
    """Prompts are new each time, so that no cache holds an answer."""
    return [
        {"prompt": tokens.choices(range(1000, 30000), k=num_in), "max_tokens": num_out}
        | {"temperature": 0.6, "ignore_eos": True}
        for num_in, num_out in zip(ins, outs, strict=True)
    ]


def mixed():
    sizes = random.Random(1)
    return requests(*([sizes.randint(100, 1024) for _ in range(256)] for _ in range(2)))


def singles():
    return requests([128] * 200, [4] * 200)


def offline(model):
    """The rate is that of `ferrule bench suite`, which makes no text."""
    llm = LLM(model, load_format="dummy", max_model_len=10240)

    def rate(bodies):
        prompts = [body.pop("prompt") for body in bodies]
        params = [SamplingParams(**body, detokenize=False) for body in bodies]
        start = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return sum(each.max_tokens for each in params) / (time.perf_counter() - start)

    def first_token_ms(body):
        start = time.perf_counter()
        stream = llm.stream(body.pop("prompt"), SamplingParams(**body))
        next(stream)
        elapsed = time.perf_counter() - start
        list(stream)
        return 1000 * elapsed

    return [rate(mixed()) for _ in range(3)], statistics.median(map(first_token_ms, singles()))


def served(model):
    start = time.perf_counter()
    with serving("ferrule", "serve", model, "--load-format=dummy", "--max-model-len=10240") as load:
        print(f"The server was ready in {time.perf_counter() - start:.1f} s.")
        rates = [load(mixed())["output_throughput"] for _ in range(3)]
        return rates, load(singles(), concurrency=1)["median_ttft_ms"]


if __name__ == "__main__":
    for measure in served, offline:
        rates, first = measure(sys.argv[1])
        listed = ", ".join(f"{rate:.0f}" for rate in rates)
        print(f"{measure.__name__}: {listed} tokens/s; the first token in {first:.2f} ms")
