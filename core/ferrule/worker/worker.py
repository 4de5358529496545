"""Starts one device: kernels, weights, cache, and a runner over them."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import torch

from ferrule.backend import Platform, Sampler, SamplerSpec, Shape
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.choice import Chooser
from ferrule.models.families import Dense
from ferrule.models.registry import open_model
from ferrule.processors import AdapterLogitsProcessor
from ferrule.protocol import Limits, longest_request
from ferrule.worker import memory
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
from ferrule.worker.vetting import vet

logger = logging.getLogger(__name__)


class Worker:
    """Making one chooses the kernels, and `start` loads them."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        platform: Platform,
        families: Mapping[str, type[Dense]] | None = None,
    ) -> None:
        self.config, self.checkpoint, self.platform = config, checkpoint, platform
        self.model = open_model(config, checkpoint, platform.dtypes, families or {})
        sizes = self.model.sizes
        if (config.max_model_len or 0) > sizes.max_length:
            raise FerruleError(
                f"max_model_len={config.max_model_len} is more than the {sizes.max_length} "
                "tokens that the model was made for: lower it"
            )
        self.chooser = Chooser(platform)
        self.chooser.equip(self.model.operations())
        sampling = SamplerSpec(
            dtype=sizes.dtype, vocab_size=sizes.vocab_size, logprobs_mode=config.logprobs_mode
        )
        self.sampler = self.chooser.build("sampler", Sampler, sampling)

    @torch.inference_mode()
    def start(self, processors: Sequence[type[AdapterLogitsProcessor]]) -> tuple[Runner, Limits]:
        try:
            return self._start(processors)
        except (MemoryError, RuntimeError) as error:
            if not memory.ran_out(error):
                raise
            raise FerruleError(
                "the device ran out of memory while starting: free some, or lower "
                f"gpu_memory_utilization or kv_cache_memory_bytes ({describe(error)})"
            ) from None

    def _start(self, processors: Sequence[type[AdapterLogitsProcessor]]) -> tuple[Runner, Limits]:
        config, platform, model = self.config, self.platform, self.model
        budget = memory.Budget(config, platform)
        budget.check_weights(model.weight_bytes)
        model.load(config, self.checkpoint, self.chooser)
        vet(model, self.checkpoint.name, platform)

        max_tokens = config.max_num_batched_tokens or platform.max_num_batched_tokens
        max_requests = config.max_num_seqs or platform.max_num_seqs
        use_graphs = self.chooser.capturable and model.capturable and not config.enforce_eager
        backend = platform.graph_backend() if use_graphs else None
        max_padded = round_up(min(backend.max_tokens, max_tokens + max_requests)) if backend else 0
        cache = Cache(model.operations())
        padding_blocks = cache.padding_blocks(max_padded)
        working = memory.working_bytes(model, max_tokens + max_padded, max_requests)
        room = budget.cache_bytes(model.weight_bytes, working + padding_blocks * cache.block_bytes)
        limits = self._limits(
            cache, cache.num_blocks(room, padding_blocks), max_tokens, max_requests
        )
        shapes = Shapes(max_padded, max_requests, limits.max_model_len)
        cache.allocate(limits.num_blocks + padding_blocks, shapes.max_context, limits.max_model_len)

        batch = Batch(limits, shapes.max_context, padding_blocks)
        state, largest = SamplingState(limits, platform.device), shapes.largest(max_tokens)
        staging = Staging(batch, state, cache, platform, largest)
        editors = Editors([cls(config, platform.device, platform.pin_memory) for cls in processors])
        size, dtype = (largest.requests, model.sizes.width), model.sizes.dtype
        handover = torch.empty(size, dtype=dtype, device=platform.device)
        segments = Segments(model, self.sampler, staging, state, handover)
        routes = None
        if config.enable_return_routed_experts:
            routes = RouteLog(model, batch, limits, largest.tokens, platform)
        runner = Runner(segments, batch, Graphs(backend, shapes, segments), editors, routes)
        if backend:
            self._warm_up(runner, shapes.every())
        return runner, limits

    def _limits(self, cache: Cache, num_blocks: int, max_tokens: int, max_requests: int) -> Limits:
        config, sizes, size = self.config, self.model.sizes, cache.block_size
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
            *(config.model, self.platform.name, memory.in_units(self.model.weight_bytes)),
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
        )

    def _warm_up(self, runner: Runner, shapes: list[Shape]) -> None:
        """Compiles every kernel now, side by side, rather than each when a request needs it."""
        staging = runner.segments.staging
        everything = Needs(filters=True, adjustments=True, num_logprobs=1)
        if (compiling := self.platform.compiling()) is None:
            return
        short = dataclasses.replace(runner.segments, model=self.model.abridged())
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
