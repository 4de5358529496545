"""Sizes the cache and the steps for a loaded model, and puts a runner together."""

import dataclasses
import logging
from collections.abc import Sequence

import torch

from ferrule.backend import Sampler, Shape
from ferrule.config import EngineConfig
from ferrule.models.model import Model
from ferrule.processors import AdapterLogitsProcessor
from ferrule.protocol import Limits, longest_request
from ferrule.worker import memory
from ferrule.worker.adapters import Slots
from ferrule.worker.batch import Batch
from ferrule.worker.cache import Cache
from ferrule.worker.edits import Editors
from ferrule.worker.graphs import Graphs
from ferrule.worker.routes import RouteLog
from ferrule.worker.runner import Runner
from ferrule.worker.sampling import Needs, SamplingState
from ferrule.worker.segments import Segments
from ferrule.worker.shapes import Shapes, round_up
from ferrule.worker.staging import Staging

logger = logging.getLogger(__name__)


class Assembly:
    def __init__(
        self,
        config: EngineConfig,
        model: Model,
        sampler: Sampler,
        processors: Sequence[type[AdapterLogitsProcessor]],
        budget: memory.Budget,
        use_graphs: bool,
    ) -> None:
        self._config, self._model, self._sampler = config, model, sampler
        self._platform = platform = sampler.platform
        self._editors = [cls(config, platform.device, platform.pin_memory) for cls in processors]
        max_tokens = config.max_num_batched_tokens or platform.max_num_batched_tokens
        max_requests = config.max_num_seqs or platform.max_num_seqs
        backend = platform.graph_backend() if use_graphs else None
        max_padded = round_up(min(backend.max_tokens, max_tokens + max_requests)) if backend else 0
        self.cache = cache = Cache(model.operations())
        self._padding_blocks = padding = cache.padding_blocks(max_padded)
        working = memory.working_bytes(model, max_tokens + max_padded, max_requests)
        room = budget.cache_bytes(model.weight_bytes, working + padding * cache.block_bytes)
        self.limits = self._limits(cache.num_blocks(room, padding), max_tokens, max_requests)
        self._shapes = Shapes(max_padded, max_requests, self.limits.max_model_len)

    def runner(self) -> Runner:
        """A new one, with an empty cache and no graphs yet."""
        model, platform, limits, shapes = self._model, self._platform, self.limits, self._shapes
        padding, largest = self._padding_blocks, shapes.largest(limits.max_num_batched_tokens)
        self.cache.allocate(limits.num_blocks + padding, shapes.max_context, limits.max_model_len)
        batch = Batch(limits, shapes.max_context, padding)
        state = SamplingState(limits, platform.device)
        slots = Slots(model.adapted, limits.max_num_seqs) if model.adapted else None
        staging = Staging(batch, state, self.cache, platform, largest, slots)
        size, dtype = (largest.requests, model.sizes.width), model.sizes.dtype
        handover = torch.empty(size, dtype=dtype, device=platform.device)
        segments = Segments(model, self._sampler, staging, state, handover)
        routes = None
        if self._config.enable_return_routed_experts:
            routes = RouteLog(model, batch, limits, largest.tokens, platform)
        backend = platform.graph_backend() if shapes.max_tokens else None
        graphs = Graphs(backend, shapes, segments)
        runner = Runner(segments, batch, graphs, Editors(self._editors), routes)
        if backend:
            self._warm_up(runner, shapes.every())
        return runner

    def _limits(self, num_blocks: int, max_tokens: int, max_requests: int) -> Limits:
        config, sizes, cache = self._config, self._model.sizes, self.cache
        size = cache.block_size
        fitting = longest_request(cache.groups, num_blocks, size, max_tokens, sizes.max_length)
        max_model_len = memory.fit_context(config.max_model_len, sizes.default_length, fitting)
        if sizes.default_length < sizes.max_length:
            logger.warning(
                "For a max_model_len over %d, the model has other RoPE factors, which then apply "
                "to short requests too. It is %d now, and may be up to %d.",
                *(sizes.default_length, max_model_len, sizes.max_length),
            )
        logger.info(
            "%s on %s: %s of weights, and a KV cache of %d tokens.",
            *(config.model, self._platform.name, memory.in_units(self._model.weight_bytes)),
            num_blocks * size,
        )
        return Limits(
            sizes.vocab_size,
            max_model_len,
            max_requests,
            max_tokens,
            size,
            num_blocks,
            cache.groups,
            config.max_loras * config.enable_lora,
        )

    def _warm_up(self, runner: Runner, shapes: list[Shape]) -> None:
        """Compiles every kernel now, side by side, rather than each when a request needs it."""
        staging = runner.segments.staging
        everything = Needs(filters=True, adjustments=True, num_logprobs=1)
        if (compiling := self._platform.compiling()) is None:
            return
        short = dataclasses.replace(runner.segments, model=self._model.abridged())
        with compiling:
            for i, shape in enumerate(shapes):
                # The sampler's kernels do not depend on the shape, so the variants take turns.
                frame = staging.frame(shape, Needs(bool(i & 1), bool(i & 2), 1 if i & 4 else None))
                staging.upload(frame)  # any reference among the kernels really runs
                logits = short.model.logits(short.body(frame))
                short.sampler(logits, frame.step.sampling)
            words = -(-logits.shape[1] // 32)
            short.sampler.restrict(logits, logits.new_zeros(len(logits), words, dtype=torch.int32))
        # Graphs share their memory, so the smaller ones can reuse what the largest has claimed.
        if largest := runner.graphs.pad(shapes[0]):
            runner.graphs.whole(staging.frame(largest, everything))
