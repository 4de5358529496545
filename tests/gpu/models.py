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
