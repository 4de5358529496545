"""What a JSON schema adds to a decode step of 64 requests.

    python benchmarks/structured.py MODEL

MODEL needs a config and a tokenizer. Its weights are random, so no token is likelier than another.
"""

import random
import statistics
import sys
import time

from ferrule import LLM, SamplingParams, StructuredOutputsParams

BATCH, CONTEXT, STEPS = 64, 512, 256
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "joined": {"type": "string", "format": "date"},
    "tags": {
        "type": "array",
        "items": {"type": "string", "pattern": "^[a-z]{3,12}$"},
        "maxItems": 4,
    },
}
RECORD = {"properties": PERSON, "required": list(PERSON), "additionalProperties": False}
SCHEMAS = {
    "none": None,
    "records": {"type": "array", "items": {"type": "object"} | RECORD, "minItems": 100},
    "free text": {"type": "array", "items": {"type": "string"}, "minItems": 1000},
}


def seconds(llm, schema, length):
    prompts = [random.choices(range(1000, 30000), k=CONTEXT) for _ in range(BATCH)]
    form = schema and StructuredOutputsParams(json=schema)
    params = SamplingParams(max_tokens=length, ignore_eos=True, structured_outputs=form)
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    elapsed = time.perf_counter() - start
    assert {output.outputs[0].finish_reason for output in outputs} == {"length"}
    return elapsed


if __name__ == "__main__":
    llm = LLM(sys.argv[1], load_format="dummy", max_model_len=10240)
    for name, schema in SCHEMAS.items():
        _warm_up, *runs = (
            seconds(llm, schema, 1 + STEPS) - seconds(llm, schema, 1) for _ in range(4)
        )
        print(f"{name}: {1000 * statistics.median(runs) / STEPS:.3f} ms a step")
