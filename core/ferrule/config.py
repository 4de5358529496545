"""The engine's settings, declared once for Python and for the command line."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from ferrule.checks import Count, Positive, check_fields, checked, known_only
from ferrule.errors import FerruleError

logger = logging.getLogger(__name__)

Policy = Literal["fcfs", "priority", "prefill_first"]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
DType = Literal["auto", "bfloat16", "float16", "half", "float32", "float"]
ReasoningParser = Literal[
    "auto", "none", "deepseek_r1", "deepseek_v3", "glm45", "openai_gptoss", "qwen3"
]

# Options that only tune vLLM's insides.
IGNORED = frozenset(
    {
        "api_server_count",
        "attention_backend",
        "attention_config",
        "block_size",
        "calculate_kv_scales",
        "compilation_config",
        "disable_cascade_attn",
        "disable_custom_all_reduce",
        "disable_log_requests",
        "disable_log_stats",
        "enable_chunked_prefill",
        "limit_mm_per_prompt",
        "max_seq_len_to_capture",
        "optimization_level",
        "prefix_caching_hash_algo",
        "swap_space",
        "use_tqdm_on_load",
    }
)

# vLLM's features that ferrule lacks, each with the values that leave it off.
ABSENT: dict[str, tuple[object, ...]] = {
    "chat_template_content_format": ("auto", "string"),
    "data_parallel_size": (1,),
    "distributed_executor_backend": (None, "uni", "mp"),
    "enable_expert_parallel": (False,),
    "fully_sharded_loras": (False,),
    "kv_transfer_config": (None,),
    "lora_dtype": ("auto",),
    "pipeline_parallel_size": (1,),
    "response_role": ("assistant",),
    "runner": ("auto", "generate"),
    "speculative_config": (None,),
    "structured_outputs_config": (
        None,
        *({"backend": b} for b in ("auto", "guidance", "xgrammar")),
    ),
    "tensor_parallel_size": (1,),
    "tokenizer_mode": ("auto", "hf"),
}


def described(text: str) -> Meta:
    return Meta(description=text)


class _Profiling(msgspec.Struct):
    torch_profiler_dir: str
    profiler: Literal["torch"] = "torch"


class EngineConfig(msgspec.Struct, kw_only=True):
    """Where None is the default, the model or the platform decides."""

    model: Annotated[str, Meta(min_length=1), described("A folder or a Hugging Face repository.")]
    revision: Annotated[str | None, described("The model's branch, tag or commit.")] = None
    download_dir: Annotated[str | None, described("Where downloads are kept.")] = None
    hf_token: Annotated[str | bool | None, described("A token for gated repositories.")] = None
    hf_overrides: Annotated[dict[str, Any] | None, described("Replaces fields of config.json.")] = (
        None
    )
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], described("'dummy' makes up random weights.")
    ] = "auto"
    dtype: Annotated[DType, described("Of the weights, activations and cache.")] = "auto"
    quantization: Annotated[
        str | None, described("'fp8', 'int8' or 'int4' quantises the weights as they load.")
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3", "int8", "bfloat16", "float16"],
        described("Of the cache. 'auto' is `dtype`."),
    ] = "auto"
    cpu_offload_gb: Annotated[
        float, Meta(ge=0, le=2**20), described("GiB of weights to keep in the host's memory.")
    ] = 0

    model_impl: Annotated[
        Literal["auto", "ferrule", "vllm", "transformers"],
        described("Whose code runs the model. 'auto' takes transformers' if ferrule has none."),
    ] = "auto"

    tokenizer: Annotated[str | None, described("Another folder or repository to take it from.")] = (
        None
    )
    tokenizer_revision: Annotated[str | None, described("The tokenizer's revision.")] = None
    skip_tokenizer_init: Annotated[bool, described("Take and give token ids only.")] = False
    trust_remote_code: Annotated[bool, described("Run the checkpoint's own code.")] = False

    platform: Annotated[str | None, described("The plugin to use, not the best one found.")] = None
    enforce_eager: Annotated[bool, described("Capture no graphs.")] = False
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), described("The share of the device's memory to use.")
    ] = 0.92
    kv_cache_memory_bytes: Annotated[Positive | None, described("The KV cache's size.")] = None

    enable_sleep_mode: Annotated[
        bool, described("Let a server's clients put it to sleep, and replace its weights.")
    ] = False

    enable_lora: Annotated[bool, described("Let requests bring LoRA adapters.")] = False
    max_loras: Annotated[int, Meta(ge=1, le=256), described("The most adapters in a step.")] = 8
    max_lora_rank: Annotated[int, Meta(ge=1, le=512), described("The highest rank of one.")] = 16
    max_cpu_loras: Annotated[
        Positive, described("The idle adapters to keep in the host's memory.")
    ] = 32

    max_model_len: Annotated[Positive | None, described("The most tokens in a request.")] = None
    max_num_seqs: Annotated[Positive | None, described("The most requests in a step.")] = None
    max_num_batched_tokens: Annotated[Positive | None, described("The most tokens in a step.")] = (
        None
    )
    enable_prefix_caching: Annotated[bool, described("Compute a repeated prefix once.")] = True
    scheduling_policy: Annotated[Policy, described("Which request goes first.")] = "fcfs"
    async_scheduling: Annotated[bool, described("Plan a step while the last one runs.")] = True

    seed: Annotated[Count, described("Seeds the requests that bring no seed.")] = 0
    generation_config: Annotated[
        Literal["auto", "vllm"], described("'vllm' ignores the checkpoint's sampling defaults.")
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any] | None, described("Replaces the checkpoint's sampling defaults.")
    ] = None
    max_logprobs: Annotated[
        int, Meta(ge=-1), described("The most log-probabilities for a token; -1 for no limit.")
    ] = 20
    logprobs_mode: Annotated[LogprobsMode, described("What `logprobs` reports.")] = "raw_logprobs"
    enable_return_routed_experts: Annotated[
        bool, described("Return the experts that were chosen for each token.")
    ] = False
    logits_processors: Annotated[
        list[Any] | None, described("Logits processor classes, or names such as 'module:Class'.")
    ] = None

    reasoning_parser: Annotated[
        ReasoningParser, described("How the model sets its thinking apart from its answer.")
    ] = "auto"

    step_timeout: Annotated[
        float,
        Meta(gt=0),
        described("Seconds after which a step in a child process counts as hung."),
    ] = 300
    profiler_config: Annotated[
        dict[str, Any] | None, described('As {"torch_profiler_dir": FOLDER}, allows profiling.')
    ] = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.profiler_config is not None:
            given = known_only(_Profiling, self.profiler_config, {})
            checked("profiler_config", given, _Profiling)

    @property
    def cache_codes(self) -> Literal["fp8", "int8"] | None:
        if self.kv_cache_dtype == "int8":
            return "int8"
        return "fp8" if self.kv_cache_dtype.startswith("fp8") else None

    @property
    def trace_folder(self) -> Path:
        if self.profiler_config is None:
            raise FerruleError('profiling needs profiler_config={"torch_profiler_dir": FOLDER}')
        return Path(self.profiler_config["torch_profiler_dir"]).expanduser()

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Takes what a vLLM program passes to `LLM`. None stands for an option's default."""
        for name in sorted(IGNORED.intersection(options)):
            logger.warning("%s only tunes vLLM's insides, and has no effect here.", name)
        kept = {name: value for name, value in options.items() if name not in IGNORED}
        known = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in known_only(cls, kept, ABSENT).items()
            if value is not None or name == "model"
        }
        if "dtype" in known:
            known["dtype"] = str(known["dtype"]).removeprefix("torch.")
        if known.get("max_model_len") in (-1, "auto"):
            del known["max_model_len"]
        return cls(**known)
