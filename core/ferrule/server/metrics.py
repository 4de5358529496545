"""Prometheus metrics, with vLLM's names, labels and buckets. Only the event loop touches them."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, GCCollector, PlatformCollector, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from ferrule.protocol import FinishReason, Limits, Load

# fmt: off
_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)
_GAP = 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80
_PHASE = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
# fmt: on


class Histogram:
    """Unlike prometheus-client's, it takes no lock, and many equal observations as one."""

    def __init__(self, name: str, text: str, bounds: Sequence[float]) -> None:
        self._name, self._text, self._bounds = name, text, bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def family(self, labels: dict[str, str]) -> Metric:
        family = Metric(f"vllm:{self._name}", self._text, "histogram")
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        for bound, count in zip(bounds, itertools.accumulate(self._counts), strict=True):
            family.add_sample(f"{family.name}_bucket", labels | {"le": bound}, count)
        family.add_sample(f"{family.name}_count", labels, sum(self._counts))
        family.add_sample(f"{family.name}_sum", labels, self._sum)
        return family


class Metrics(Collector):
    """Plain numbers, which become samples only when they are asked for."""

    def __init__(self, model_name: str) -> None:
        self._labels = {"model_name": model_name, "engine": "0"}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        for collector in ProcessCollector, PlatformCollector, GCCollector:
            collector(registry=self._registry)

        self.load = Load()
        self.prompt_tokens = self.cached_tokens = self.generation_tokens = 0
        self.cache_queries = self.cache_hits = 0
        self.endings: dict[str, int] = dict.fromkeys(get_args(FinishReason), 0)
        self.refusals = Counter[int]()
        self.first_token = Histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN
        )
        self.gap = Histogram("inter_token_latency_seconds", "From a token to the next.", _GAP)
        self.mean_gap = Histogram(
            "request_time_per_output_token_seconds", "A request's mean time between tokens.", _GAP
        )
        self.whole = Histogram("e2e_request_latency_seconds", "From arrival to the end.", _PHASE)
        self.queue = Histogram("request_queue_time_seconds", "Waiting for a first step.", _PHASE)
        self.prefill = Histogram(
            "request_prefill_time_seconds", "From the first step to the first token.", _PHASE
        )
        self.decode = Histogram(
            "request_decode_time_seconds", "From the first token to the last.", _PHASE
        )
        self.inference = Histogram(
            "request_inference_time_seconds", "From the first step to the last token.", _PHASE
        )
        self.n = Histogram("request_params_n", "Samples of a prompt.", (1, 2, 5, 10, 20))
        self.cache_config: dict[str, str] = {}
        self._count_lengths(())

    def fit(self, limits: Limits) -> None:
        """Takes what is known only once the engine has started. Call it before any request."""
        self.cache_config = {
            "block_size": str(limits.block_size),
            "num_gpu_blocks": str(limits.num_blocks),
        }
        rounds = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
        self._count_lengths([bound for bound in rounds if bound <= limits.max_model_len])

    def exposition(self, accept: str) -> tuple[bytes, str]:
        encode, content_type = choose_encoder(accept)
        return encode(self._registry), content_type

    def collect(self) -> Iterator[Metric]:
        load = self.load
        for name, text, level in [
            ("num_requests_running", "Requests in the batch.", load.num_running),
            ("num_requests_waiting", "Requests that wait for the batch.", load.num_waiting),
            ("kv_cache_usage_perc", "The share of blocks in use, up to 1.", load.cache_usage),
        ]:
            gauge = Metric(f"vllm:{name}", text, "gauge")
            gauge.add_sample(gauge.name, self._labels, level)
            yield gauge
        for name, text, count in [
            ("num_preemptions", "Times that a request lost its blocks.", load.num_preemptions),
            ("prefix_cache_queries", "Prompt tokens sought in the cache.", self.cache_queries),
            ("prefix_cache_hits", "Prompt tokens found in the cache.", self.cache_hits),
            ("prompt_tokens", "Tokens of prompts that have been answered.", self.prompt_tokens),
            ("prompt_tokens_cached", "Those that came from the cache.", self.cached_tokens),
            ("generation_tokens", "Tokens generated.", self.generation_tokens),
        ]:
            counter = Metric(f"vllm:{name}", text, "counter")
            counter.add_sample(f"{counter.name}_total", self._labels, count)
            yield counter
        ended = Metric("vllm:request_success", "Requests that have ended, by reason.", "counter")
        for reason, count in self.endings.items():
            labels = self._labels | {"finished_reason": reason}
            ended.add_sample(f"{ended.name}_total", labels, count)
        yield ended
        refused = Metric("ferrule:refusals", "Requests that got an error status.", "counter")
        for status, count in self.refusals.items():
            refused.add_sample(
                f"{refused.name}_total", self._labels | {"status": str(status)}, count
            )
        yield refused
        info = Metric("vllm:cache_config_info", "The cache's settings, as labels.", "gauge")
        info.add_sample(info.name, self.cache_config | {"engine": "0"}, 1)
        yield info
        for each in vars(self).values():
            if isinstance(each, Histogram):
                yield each.family(self._labels)

    def _count_lengths(self, bounds: Sequence[int]) -> None:
        self.prompt_length = Histogram("request_prompt_tokens", "A prompt's length.", bounds)
        self.computed_length = Histogram(
            "request_prefill_kv_computed_tokens", "A prompt's length beyond the cache.", bounds
        )
        self.output_length = Histogram("request_generation_tokens", "An output's length.", bounds)
        self.longest_output = Histogram(
            "request_max_num_generation_tokens", "The length of a prompt's longest sample.", bounds
        )
        self.max_tokens = Histogram("request_params_max_tokens", "An output's limit.", bounds)
