"""The parts of the suite, in the order in which they run."""

import contextlib
from collections.abc import Callable, Collection, Iterable

import torch

from ferrule.backend import Platform
from ferrule.errors import FerruleError
from ferrule.testing import attention, communicator, lora, models, moe, recurrent, rowwise, sampler
from ferrule.testing.report import Report
from ferrule.testing.trial import Trial

_KERNELS: dict[str, Callable[[Trial], None]] = {
    "embedding": rowwise.embedding,
    "norm": rowwise.norm,
    "linear": rowwise.linear,
    "quantised-linear": rowwise.quantised_linear,
    "lora": lora.lora,
    "attention": attention.attention,
    "latent": attention.latent,
    "recurrent": recurrent.recurrent,
    "router": moe.router,
    "experts": moe.experts,
    "quantised-experts": moe.quantised_experts,
    "sampler": sampler.sampler,
}
_PARTS = _KERNELS | {"communicator": communicator.communicator, "models": models.models}
PARTS = tuple(_PARTS)
"""What `only` can name. Graphs are checked with the models."""


def check(platform: Platform, *, only: Collection[str] = PARTS, timed: bool = True) -> Report:
    """Runs the suite. A kernel that is wrong or raises an error fails in the report, not here."""
    if unknown := set(only) - set(PARTS):
        raise FerruleError(f"the suite has no part {min(unknown)!r}: use {', '.join(PARTS)}")
    if (compiling := platform.compiling()) is not None:
        # A rehearsal compiles the kernels side by side. What fails here will fail again below.
        with contextlib.suppress(Exception), compiling:
            _run(Trial(platform, timed=False), (part for part in _KERNELS if part in only))
    return _run(Trial(platform, timed), (part for part in PARTS if part in only))


@torch.inference_mode()
def _run(trial: Trial, parts: Iterable[str]) -> Report:
    for part in parts:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _PARTS[part](trial)
    return trial.report
