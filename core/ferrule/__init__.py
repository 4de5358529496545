"""An LLM inference engine with a device-agnostic core and hardware plugins."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ferrule.async_llm import AsyncEngineArgs as AsyncEngineArgs
    from ferrule.async_llm import AsyncLLM as AsyncLLM
    from ferrule.errors import EngineDeadError as EngineDeadError
    from ferrule.errors import FerruleError as FerruleError
    from ferrule.inputs import TextPrompt as TextPrompt
    from ferrule.inputs import TokensPrompt as TokensPrompt
    from ferrule.llm import LLM as LLM
    from ferrule.logprobs import Logprob as Logprob
    from ferrule.lora import LoRARequest as LoRARequest
    from ferrule.outputs import CompletionOutput as CompletionOutput
    from ferrule.outputs import RequestOutput as RequestOutput
    from ferrule.processors import AdapterLogitsProcessor as AdapterLogitsProcessor
    from ferrule.sampling_params import RequestOutputKind as RequestOutputKind
    from ferrule.sampling_params import SamplingParams as SamplingParams
    from ferrule.sampling_params import StructuredOutputsParams as StructuredOutputsParams

__version__ = "0.1.0"

# Otherwise `import torch` loads every installed vendor extension, and one broken extension fails
# it for all. The plugin that wins imports its own.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")

# Names load on first use, so that `import ferrule` and a plugin's probe import no torch.
_HOMES = {
    "AdapterLogitsProcessor": "processors",
    "AsyncEngineArgs": "async_llm",
    "AsyncLLM": "async_llm",
    "CompletionOutput": "outputs",
    "EngineDeadError": "errors",
    "FerruleError": "errors",
    "LLM": "llm",
    "LoRARequest": "lora",
    "Logprob": "logprobs",
    "RequestOutput": "outputs",
    "RequestOutputKind": "sampling_params",
    "SamplingParams": "sampling_params",
    "StructuredOutputsParams": "sampling_params",
    "TextPrompt": "inputs",
    "TokensPrompt": "inputs",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ferrule.{_HOMES[name]}"), name)
