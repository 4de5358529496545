"""The layer shapes of published models."""

from typing import NamedTuple

from tests.gpu.rig import attention_spec, linear_spec


class Model(NamedTuple):
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    qk_norm: bool = False
    qkv_bias: bool = False
    window: int | None = None

    def linears(self):
        qkv = (self.heads + 2 * self.kv_heads) * self.head_size
        return {
            "qkv": linear_spec(self.width, qkv, "norm" + " bias" * self.qkv_bias),
            "out": linear_spec(self.heads * self.head_size, self.width, "residual"),
            "gate_up": linear_spec(self.width, self.inner, "norm swiglu"),
            "down": linear_spec(self.inner, self.width, "residual"),
            "head": linear_spec(self.width, self.vocab_size),
        }

    def attention(self):
        return attention_spec(self.heads, self.kv_heads, self.head_size, self.qk_norm, self.window)


MODELS = {
    "smollm2-135m": Model(576, 1536, 9, 3, 64, 49152),
    "qwen3-0.6b": Model(1024, 3072, 16, 8, 128, 151936, qk_norm=True),
    "llama-3.2-1b": Model(2048, 8192, 32, 8, 64, 128256),
    "qwen2.5-1.5b": Model(1536, 8960, 12, 2, 128, 151936, qkv_bias=True),
    "mistral-7b": Model(4096, 14336, 32, 8, 128, 32000, window=4096),
    "llama-3.1-8b": Model(4096, 14336, 32, 8, 128, 128256),
}

# Single layers, for what the models above lack.
ATTENTIONS = {
    "gemma-2-9b": attention_spec(16, 8, 256, soft_cap=50.0),
    "gemma-2-9b-window": attention_spec(16, 8, 256, window=4096, soft_cap=50.0),
    "gemma-3-4b-window": attention_spec(8, 4, 256, qk_norm=True, window=1024),
    "gemma-3-27b-window": attention_spec(32, 16, 128, qk_norm=True, window=1024),
    "gpt-oss": attention_spec(64, 8, 64, sinks=True),
    "gpt-oss-window": attention_spec(64, 8, 64, window=128, sinks=True),
    "hunyuan-7b": attention_spec(32, 8, 128, qk_norm=True, late_norm=True),
    "llama-4-chunk": attention_spec(40, 8, 128, qk_norm=True, chunk=8192),
    "phi-3-mini": attention_spec(32, 32, 96, window=2047),
    "qwen3-next": attention_spec(16, 2, 256, qk_norm=True),
    "gemma-2-9b-fp8": attention_spec(16, 8, 256, soft_cap=50.0, cache_codes="fp8"),
    "gpt-oss-window-fp8": attention_spec(64, 8, 64, window=128, sinks=True, cache_codes="fp8"),
    "llama-3.1-8b-fp8": attention_spec(32, 8, 128, cache_codes="fp8"),
    "llama-3.2-1b-fp8": attention_spec(32, 8, 64, cache_codes="fp8"),
    "phi-3-mini-int8": attention_spec(32, 32, 96, window=2047, cache_codes="int8"),
    "qwen3-0.6b-fp8": attention_spec(16, 8, 128, qk_norm=True, cache_codes="fp8"),
}
LINEARS = {
    "gemma-3-4b-gate_up": linear_spec(2560, 10240, "norm geglu"),
    "gemma-3-4b-down": linear_spec(10240, 2560, "post_norm residual"),
    "granite-3-8b-down": linear_spec(12800, 4096, "scale residual"),
    "qwen3-next-shared_weight": linear_spec(2048, 1),
}
