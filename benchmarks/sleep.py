"""How much of the device's memory sleep gives back, and how long it and waking take.

    python benchmarks/sleep.py FOLDER_WITH_A_CONFIG

Weights are random. Memory is what the driver reports, beyond what the idle process holds.
"""

import sys
import time

from ferrule import LLM, SamplingParams
from ferrule.discovery import Plugins


def timed(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def main(model):
    platform = Plugins().start()
    idle, _ = platform.memory()
    llm = LLM(model, load_format="dummy", skip_tokenizer_init=True)

    def answers():
        params = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True)
        prompts = [list(range(1000 * i, 1000 * i + 40 * i)) for i in range(1, 17)]
        return [x.outputs[0].token_ids for x in llm.generate(prompts, params, use_tqdm=False)]

    before = answers()
    for level in 1, 2:
        awake = idle - platform.memory()[0]
        falling = timed(llm.sleep, level)
        asleep = idle - platform.memory()[0]
        rising = timed(llm.wake_up)
        print(
            f"Level {level} gives back {1 - asleep / awake:.1%} of {awake / 2**30:.1f} GiB in "
            f"{falling:.1f} s, and wakes in {rising:.1f} s. The same output: {answers() == before}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1])
