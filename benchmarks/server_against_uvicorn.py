"""Events a second to 256 clients: a model that costs nothing, beside a bare uvicorn loop.

    python benchmarks/server_against_uvicorn.py

This file is also that loop's app, and the plugin whose kernels do no work.
"""

import asyncio
import json
import os
import statistics
import tempfile
from pathlib import Path

from ferrule.hooks import API_VERSION, Probe, hookimpl

CLIENTS, TOKENS, ROUNDS = 256, 1000, 5
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHRUNK = {"num_hidden_layers": 1, "hidden_size": 18, "head_dim": 2, "intermediate_size": 2}
CHOICE = {"index": 0, "text": " the", "logprobs": None, "finish_reason": None}
CHUNK = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "model": MODEL, "choices": [CHOICE]}
EVENT = f"data: {json.dumps(CHUNK)}\n\n".encode()


async def app(scope, receive, send):
    """Sends one ready-made event to each client in turn."""
    await receive()
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for _ in range(TOKENS):
        await send({"type": "http.response.body", "body": EVENT, "more_body": True})
        await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


@hookimpl
def ferrule_probe():
    return Probe(name="free", api_version=API_VERSION, devices=["0"])


@hookimpl
def ferrule_platform():
    from ferrule import backend

    class Attention(backend.AttentionBackend):
        def __call__(self, qkv, step):
            return qkv

    class Linear(backend.Linear):
        handles = frozenset(backend.LinearSpec.__dataclass_fields__)

        def __call__(self, x, residual=None):
            return x

    class Sampler(backend.Sampler):
        def __call__(self, logits, sampling, raw=None):
            return backend.Sampled((1000 + 1000 * sampling.uniform).int(), None)

    platform = backend.Platform("free", "cpu")
    platform.kernels, platform.max_num_seqs = (Attention, Linear, Sampler), CLIENTS
    platform.max_cache_bytes = 2**25
    return platform


def main(folder):
    from servers import serving

    name = Path(__file__).stem
    (package := Path(folder, "free-1.dist-info")).mkdir()
    (package / "METADATA").write_text("Name: free\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[ferrule]\nfree = {name}\n")
    path = os.pathsep.join([folder, str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": path, "FERRULE_PLATFORM": "free", "OMP_NUM_THREADS": "1"}
    free = "--load-format=dummy", f"--hf-overrides={json.dumps(SHRUNK)}"
    bodies = [{"prompt": "Hello", "max_tokens": TOKENS}] * CLIENTS
    with (
        serving("uvicorn", f"{name}:app", "--lifespan=off", env=env) as bare,
        serving("ferrule", "serve", MODEL, *free, env=env) as ours,
    ):
        rounds = [
            [load(bodies)["event_throughput"] for load in (bare, ours)] for _ in range(ROUNDS)
        ]
    theirs, mine = map(statistics.median, zip(*rounds, strict=True))
    print(f"uvicorn {theirs:.0f} events/s, ferrule {mine:.0f}: {mine / theirs:.0%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
