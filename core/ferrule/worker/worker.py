"""One device: its kernels and weights, and a runner over them."""

import functools
from collections.abc import Mapping, Sequence

import torch

from ferrule.backend import Platform, Sampler, SamplerSpec
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.models.checkpoint import Checkpoint
from ferrule.models.choice import Chooser
from ferrule.models.families import Dense
from ferrule.models.registry import open_model
from ferrule.processors import AdapterLogitsProcessor
from ferrule.protocol import Limits
from ferrule.worker import memory
from ferrule.worker.adapters import Library
from ferrule.worker.assembly import Assembly
from ferrule.worker.calibration import calibrate
from ferrule.worker.custody import Custody, NewWeights, Staged
from ferrule.worker.runner import Runner
from ferrule.worker.vetting import vet


class Worker:
    """Making one chooses the kernels, and `start` loads them."""

    runner: Runner | None = None
    """With the cache and the graphs. There is none while it sleeps."""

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
        opener = functools.partial(open_model, config, dtypes=[sizes.dtype], added=families or {})
        self.custody = Custody(config, checkpoint, self.model, platform, opener)
        self.library = Library(config, self.model, platform)

    @property
    def is_sleeping(self) -> bool:
        return self.runner is None or self.custody.is_away

    @torch.inference_mode()
    def start(self, processors: Sequence[type[AdapterLogitsProcessor]]) -> Limits:
        config, platform, model = self.config, self.platform, self.model
        remedy = "free some, or lower gpu_memory_utilization or kv_cache_memory_bytes"
        with memory.running_out("starting", remedy):
            budget = memory.Budget(config, platform)
            budget.check_weights(model.weight_bytes)
            model.load(config, self.checkpoint, self.chooser)
            vet(model, self.checkpoint.name, platform)
            calibrate(model, platform)
            graphs = self.chooser.capturable and model.capturable and not config.enforce_eager
            self._assembly = Assembly(config, model, self.sampler, processors, budget, graphs)
            self.runner = self._assembly.runner()
        return self._assembly.limits

    @torch.inference_mode()
    def sleep(self, keep_weights: bool) -> None:
        self.platform.module.synchronize(self.platform.device)
        if not self.custody.is_away:
            with memory.running_out("going to sleep", "free some on the host, or use level 2"):
                self.custody.put_away(keep_weights)
        self.runner = None
        self._assembly.cache.free()
        self.platform.release_memory()

    @torch.inference_mode()
    def wake_up(self, weights: bool, cache: bool) -> None:
        """The cache comes only after the weights. After an error it can be called again."""
        with memory.running_out("waking up", "free what it had before it slept"):
            if weights:
                self.custody.bring_back()
            if cache and self.runner is None:
                if self.custody.is_away:
                    raise FerruleError("the weights must wake before kv_cache, or with it", "tags")
                self.custody.restore()
                self.runner = self._assembly.runner()

    @torch.inference_mode()
    def stage(self, new: NewWeights) -> Staged:
        self.platform.module.synchronize(self.platform.device)
        with memory.running_out("reading new weights", "lower gpu_memory_utilization, or sleep"):
            return self.custody.stage(new)

    @torch.inference_mode()
    def update(self, staged: Staged) -> None:
        if self.runner and (slots := self.runner.segments.staging.slots):
            slots.forget()
        with memory.running_out("loading new weights", "lower gpu_memory_utilization, or sleep"):
            self.custody.apply(staged)
