"""Tiny models through the engine against the references, and their graphs against eager steps."""

import itertools
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from ferrule.backend import Platform
from ferrule.config import EngineConfig
from ferrule.engine.engine import Engine
from ferrule.executor.local import LocalExecutor
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.model import Model
from ferrule.protocol import Request
from ferrule.sampling_params import SamplingParams
from ferrule.testing.numerics import HOST, error, random_weight, tolerance
from ferrule.testing.report import require
from ferrule.testing.trial import Trial
from ferrule.worker.steps import Steps
from ferrule.worker.worker import Worker

_VOCAB_SIZE = 512
_COMMON = {
    "vocab_size": _VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3": {"head_dim": 128, "num_hidden_layers": 2, "tie_word_embeddings": True},
    "qwen2": {"head_dim": 64},
    "mistral": {"head_dim": 64, "sliding_window": 40},
    # Windows and recurrent state borrow the cache of full attention. Every token takes every
    # expert, so that rounding cannot change its choice.
    "gemma3_text": {
        "head_dim": 64,
        "num_hidden_layers": 3,
        "sliding_window": 40,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 2048,  # its norms count from zero, and so double queries and keys
    },
    "granitemoehybrid": {
        "num_hidden_layers": 2,
        "layer_types": ["mamba", "attention"],
        "attention_multiplier": 0.125,
        "mamba_n_heads": 4,
        "mamba_d_state": 32,
        "num_local_experts": 2,
        "shared_intermediate_size": 128,
    },
}
_ENGINE = {"max_num_seqs": 8, "max_num_batched_tokens": 48, "kv_cache_memory_bytes": 2**23}
# The requests end in turn, so that one graph is replayed with more and more padding.
_ANSWERS = (6, 3, 6, 5, 2, 6, 4)


class _Answer(NamedTuple):
    """A row for each new token: that token, then the likeliest ones."""

    token_ids: Tensor
    logprobs: Tensor


def models(trial: Trial) -> None:
    tokens = torch.randint(_VOCAB_SIZE, (200,)).tolist()
    prompts = [tokens[:131], tokens[:128] + tokens[-5:], tokens[140:155]]
    prompts += [tokens[-length:] for length in (1, 2, 3, 4)]
    for family, dtype in zip(_FAMILIES, itertools.cycle(trial.platform.dtypes)):
        with tempfile.TemporaryDirectory() as folder:
            _save(Path(folder), family, dtype)
            _compare(trial, folder, f"{family} in {str(dtype).removeprefix('torch.')}", prompts)


def _compare(trial: Trial, folder: str, name: str, prompts: list[list[int]]) -> None:
    report, platform, answers = trial.report, trial.platform, None
    result = report.result("model", name)
    with report.case(result, "a mixed batch"):
        worker = _worker(folder, platform, enforce_eager=True)
        chosen, dtype = {c.kernel for c in worker.chooser.choices}, worker.model.sizes.dtype
        result.note = ", ".join(kernel.__name__ for kernel in platform.kernels if kernel in chosen)
        found, _ = _generate(worker, prompts)
        expected, plain = (_score(folder, each, prompts, found) for each in (torch.float32, dtype))
        answers, allowed = found, tolerance(plain, expected, dtype)
        result.measure(error(torch.cat([answer.logprobs for answer in answers]), expected), allowed)
    if answers is None or (backend := platform.graph_backend()) is None:
        return

    result = report.result("graphs", type(backend))
    if stuck := sorted(kernel.__name__ for kernel in chosen if not kernel.capturable):
        result.note = result.note or f"not with {name}: {', '.join(stuck)} cannot be captured"
        return
    with report.case(result, f"{name}, against eager"):
        replayed, num_graphs = _generate(_worker(folder, platform), prompts)
        require(num_graphs, "no step was captured")
        for ours, theirs in zip(replayed, answers, strict=True):
            # A near tie may part the two, and then what follows cannot be compared.
            end = 1 + int((ours.token_ids[:, 0] == theirs.token_ids[:, 0]).cumprod(0).sum())
            result.measure(error(ours.logprobs[:end], theirs.logprobs[:end]), allowed)


def _worker(folder: str, platform: Platform, **options: Any) -> Worker:
    config = EngineConfig.from_options(model=folder, **_ENGINE, **options)
    return Worker(config, Checkpoint(config), platform)


def _save(folder: Path, family: str, dtype: torch.dtype) -> None:
    settings = {"model_type": family, "dtype": str(dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(settings | _COMMON | _FAMILIES[family]))
    model = _worker(str(folder), HOST).model
    save_file(random_checkpoint(model), folder / "model.safetensors")


def random_checkpoint(model: Model) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for operation in model.operations():
        for role, shape in operation.spec.weight_shapes.items():
            source = operation.sources[role]
            if names := source.names[:1] if source.tied else source.names:
                stack = random_weight(
                    role, source.shape or shape, operation.spec.weight_dtype(role)
                )
                stack = stack.mT.contiguous() if source.transposed else stack
                heights = list(source.heights or map(len, stack.tensor_split(len(names))))
                parts = (part.clone() for part in stack.split(heights))
                tensors.update(zip(names, parts, strict=True))
    return tensors


def _generate(worker: Worker, prompts: list[list[int]]) -> tuple[list[_Answer], int]:
    """The greedy answers, and how many graphs were captured for them."""
    executor = LocalExecutor(worker, ())
    engine, params = Engine(worker.config, executor), SamplingParams(temperature=0, logprobs=8)
    for i, prompt in enumerate(prompts):
        engine.add(Request(i, np.array(prompt, np.int32), params, 0, len(prompt) + _ANSWERS[i]))
    rows: list[list[tuple[Tensor, Tensor]]] = [[] for _ in prompts]
    while engine.busy:
        output = engine.step()
        for finish in output.finished.values():
            require(finish.reason != "error", str(finish.detail))
        if top := output.logprobs:
            for i, ids, values in zip(output.request_ids, top.token_ids, top.values, strict=True):
                rows[i].append((torch.tensor(ids).long(), torch.tensor(values)))
    num_graphs = len(executor.runner.graphs)
    executor.close()
    return [_Answer(*map(torch.stack, zip(*each, strict=True))) for each in rows], num_graphs


def _score(
    folder: str, dtype: torch.dtype, prompts: list[list[int]], answers: list[_Answer]
) -> Tensor:
    """The references' log-probabilities of all that was reported, when fed the same tokens."""
    worker = _worker(folder, HOST, dtype=dtype)
    model, scores = worker.model, []
    model.load(worker.config, worker.checkpoint, worker.chooser)
    steps = Steps(model.operations(), HOST, [model.sizes.max_length])
    for prompt, answer in zip(prompts, answers, strict=True):
        steps.clear()
        tokens = torch.cat([torch.tensor(prompt), answer.token_ids[:-1, 0]])
        logits = model.logits(model(tokens, steps.next({"only": len(tokens)}))[len(prompt) - 1 :])
        scores.append(logits.float().log_softmax(dim=1).gather(1, answer.token_ids))
    return torch.cat(scores)
