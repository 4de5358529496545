"""Starts one device: kernels, weights, cache, and a runner over them."""

import dataclasses
import logging
from collections.abc import Sequence

import torch

from ferrule.backend import Platform, Sampler, SamplerSpec, Shape
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError, describe
from ferrule.models import weights
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.choice import Chooser
from ferrule.models.decoder import Decoder
from ferrule.models.families import decoder_spec
from ferrule.processors import AdapterLogitsProcessor
from ferrule.protocol import Limits
from ferrule.worker import memory
from ferrule.worker.batch import Batch
from ferrule.worker.edits import Editors
from ferrule.worker.graphs import Graphs
from ferrule.worker.runner import Runner
from ferrule.worker.sampling import Needs, SamplingState
from ferrule.worker.segments import Segments
from ferrule.worker.shapes import Shapes, round_up
from ferrule.worker.staging import Staging, capacity_for

logger = logging.getLogger(__name__)


class Worker:
    """Making one chooses the kernels, and `start` loads them."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, platform: Platform) -> None:
        self.config, self.checkpoint, self.platform = config, checkpoint, platform
        spec = decoder_spec(checkpoint, config.dtype, platform.dtypes)
        if (config.max_model_len or 0) > spec.rope.max_length:
            raise FerruleError(
                f"max_model_len={config.max_model_len} is more than the {spec.rope.max_length} "
                "tokens that the model was made for: lower it"
            )
        self.chooser = Chooser(platform)
        self.model = Decoder(spec, self.chooser)
        sampling = SamplerSpec(
            dtype=spec.head.dtype,
            vocab_size=spec.head.out_features,
            logprobs_mode=config.logprobs_mode,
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
        max_tokens = config.max_num_batched_tokens or platform.max_num_batched_tokens
        max_requests = config.max_num_seqs or platform.max_num_seqs
        use_graphs = self.chooser.capturable and not config.enforce_eager
        backend = platform.graph_backend() if use_graphs else None
        max_padded = round_up(min(backend.max_tokens, max_tokens + max_requests)) if backend else 0

        limits, padding_blocks = self._load(max_tokens, max_requests, max_padded)
        shapes = Shapes(max_padded, max_requests, limits.max_model_len)
        rope = model.spec.rope.table(shapes.max_context, platform.device)
        for layer in model.layers:
            layer.attention.rope = rope
            layer.attention.allocate(limits.num_blocks + padding_blocks)

        attention = model.layers[0].attention
        batch = Batch(limits, shapes.max_context, padding_blocks)
        state = SamplingState(limits, platform.device)
        largest = shapes.largest(max_tokens)
        staging = Staging(batch, state, attention, capacity_for(largest, attention))
        editors = Editors([cls(config, platform.device, platform.pin_memory) for cls in processors])
        size, dtype = (largest.requests, model.spec.embedding.width), model.spec.embedding.dtype
        handover = torch.empty(size, dtype=dtype, device=platform.device)
        segments = Segments(model, self.sampler, staging, state, handover)
        runner = Runner(segments, batch, Graphs(backend, shapes, segments), editors)
        if backend:
            self._warm_up(runner, shapes.every())
        return runner, limits

    def _load(self, max_tokens: int, max_requests: int, max_padded: int) -> tuple[Limits, int]:
        """Loads the weights, and sizes the cache by what they leave."""
        config, model, device = self.config, self.model, self.platform.device
        budget, size = memory.Budget(config, self.platform), weights.weight_bytes(model)
        budget.check_weights(size)
        if config.load_format == "dummy":
            weights.load_weights(model, weights.Random(device), device)
        else:
            files = weights.Files(self.checkpoint, self.platform.pin_memory)
            weights.load_weights(model, files, device)

        block_size = model.layers[0].attention.block_size
        block_bytes = sum(layer.attention.block_bytes for layer in model.layers)
        padding_blocks = -(-max_padded // block_size)
        working = memory.working_bytes(model.spec, max_tokens + max_padded, max_requests)
        num_blocks = budget.cache_bytes(size, working + padding_blocks * block_bytes) // block_bytes
        longest, cache_tokens = model.spec.rope.max_length, num_blocks * block_size
        max_model_len = memory.fit_context(config.max_model_len, longest, cache_tokens)
        logger.info(
            "%s on %s: %s of weights, and a KV cache of %d tokens.",
            config.model,
            self.platform.name,
            memory.in_units(size),
            cache_tokens,
        )
        vocab_size = model.spec.embedding.vocab_size
        limits = Limits(vocab_size, max_model_len, max_requests, max_tokens, block_size, num_blocks)
        return limits, padding_blocks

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
