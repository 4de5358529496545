"""Divides the device's memory between the weights, the work of a step and the KV cache."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from ferrule.backend import (
    ExpertsSpec,
    LatentSpec,
    LinearSpec,
    LoraSpec,
    MatrixSpec,
    Platform,
    RecurrentSpec,
    Spec,
)
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe
from ferrule.models.model import Model
from ferrule.worker import prompt_scores, sampling

logger = logging.getLogger(__name__)


def in_units(num_bytes: float) -> str:
    unit, name = (2**30, "GiB") if num_bytes >= 2**30 else (2**20, "MiB")
    return f"{num_bytes / unit:.2f} {name}" if num_bytes >= 2**20 else f"{num_bytes:.0f} bytes"


@contextlib.contextmanager
def running_out(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (typed or "can't allocate memory" in str(error)):  # the CPU's has no class
            raise
        raise FerruleError(
            f"the device ran out of memory while {doing}: {remedy} ({describe(error)})"
        ) from None


def working_bytes(model: Model, max_tokens: int, max_requests: int) -> int:
    """A generous estimate of what steps need beside the weights and the cache."""
    sizes = model.sizes
    widest = max(
        (_numbers(op.spec) for op in model.operations() if op.layer is not None), default=0
    )
    activations = (
        max_tokens * (8 * sizes.width + max(widest, 8 * sizes.width)) * sizes.dtype.itemsize
    )
    logits = max(max_requests, prompt_scores.SLICE) * sizes.vocab_size * 4
    tables = max_requests * sizes.vocab_size * sampling.BYTES_A_TOKEN
    return activations + 4 * logits + tables + max(_widened(op.spec) for op in model.operations())


def _widened(spec: Spec) -> int:
    """The bytes that a kernel may take to widen one matrix."""
    if not (isinstance(spec, MatrixSpec) and spec.format):
        return 0
    return 8 * max(shape[-2] * shape[-1] for shape in spec.matrices.values())


def _numbers(spec: Spec) -> int:
    """That an operation may hold for each token."""
    match spec:
        case LinearSpec():
            return 4 * spec.out_features
        case LoraSpec():
            return 4 * spec.product_width + 2 * spec.slots * spec.rank
        case ExpertsSpec():
            return spec.top_k * (4 * spec.inner + 3 * spec.width)
        case LatentSpec():
            return 4 * spec.heads * (spec.latent_size + spec.rope_size)
        case RecurrentSpec():
            return 8 * spec.in_features
    return 0


class Budget:
    """What this engine may use: its share of the device, or of what others have left of it."""

    def __init__(self, config: EngineConfig, platform: Platform) -> None:
        self._config, self._platform = config, platform
        self._free, _ = platform.memory()
        self._total = int(self._free * config.gpu_memory_utilization)

    def check_weights(self, num_bytes: int) -> None:
        if num_bytes > self._free:
            raise FerruleError(
                f"the weights take {in_units(num_bytes)}, but only {in_units(self._free)} "
                "of memory is free: free some, or use quantization or cpu_offload_gb"
            )

    def cache_bytes(self, weights: int, working: int) -> int:
        """Call once the weights are loaded."""
        free, _ = self._platform.memory()
        if (asked := self._config.kv_cache_memory_bytes) is not None:
            if asked > free:
                raise FerruleError(
                    f"kv_cache_memory_bytes is {in_units(asked)}, but the weights leave only "
                    f"{in_units(free)} free: lower it"
                )
            return asked
        left = min(self._total - weights, free) - working
        if left <= 0:
            raise FerruleError(
                f"no memory is left for the KV cache: of the {in_units(self._total)} that "
                f"gpu_memory_utilization allows, the weights take {in_units(weights)} and a step "
                f"{in_units(working)}. Raise it, or lower max_num_seqs and max_num_batched_tokens"
            )
        return min(left, self._platform.max_cache_bytes or left)


def fit_context(asked: int | None, longest: int, cache_tokens: int) -> int:
    """`max_model_len`: what the user asked for, or else the longest that the cache can hold."""
    remedy = "raise kv_cache_memory_bytes or gpu_memory_utilization"
    if cache_tokens < (asked or 2):
        need = f"max_model_len={asked}: lower it, or" if asked else "any request:"
        raise FerruleError(f"the KV cache holds {cache_tokens} tokens, too few for {need} {remedy}")
    if asked is None and cache_tokens < longest:
        logger.warning(
            "The model takes %d tokens, but the KV cache holds %d, so that is max_model_len. "
            "For more, %s.",
            longest,
            cache_tokens,
            remedy,
        )
    return asked or min(longest, cache_tokens)
