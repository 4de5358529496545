"""The pre-norm decoder with SwiGLU and grouped queries, which every family varies."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec

from ferrule import backend
from ferrule.backend import AttentionSpec, EmbeddingSpec, LinearSpec, NormSpec
from ferrule.checks import Positive
from ferrule.errors import FerruleError
from ferrule.models.blocks import Attention, Block, Mlp
from ferrule.models.decoder import Decoder
from ferrule.models.model import Sizes
from ferrule.models.operation import Operation, Source
from ferrule.models.rope import Rope, read_settings

LayerTypes = list[Literal["full_attention", "sliding_attention"]] | None


class Names(NamedTuple):
    """Of a layer's modules in the checkpoint. An empty one is a norm that the family lacks."""

    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    before_mixer: str = "input_layernorm"
    after_mixer: str = ""
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str = ""


class Dense(msgspec.Struct, kw_only=True):
    """A family declares the fields of config.json that it reads, and overrides what it changes."""

    dtype: Any
    settings: dict[str, Any]
    """All of config.json."""

    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    num_attention_heads: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    max_position_embeddings: Positive = 32768
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False

    names: ClassVar[Names] = Names()
    rope_defaults: ClassVar[Mapping[str, Any]] = {}
    """Only a family that names partial_rotary_factor here takes one."""
    fixed: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Other fields that would change the mathematics, each with the values that do not."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """Other names that transformers saves a field under, each with the field."""

    def features(self) -> set[str]:
        """Any of qk_norm, qkv_bias, out_bias, mlp_bias, geglu, norms_from_zero and interleaved."""
        return set()

    def windows(self) -> Sequence[int | None]:
        return [None] * self.num_hidden_layers

    def decoder(self) -> Decoder:
        if self.num_attention_heads % self.kv_heads:
            raise FerruleError("num_attention_heads must be a multiple of num_key_value_heads")
        if len(getattr(self, "layer_types", None) or self.windows()) != self.num_hidden_layers:
            raise FerruleError("layer_types must have num_hidden_layers entries")
        width, count = self.hidden_size, self.num_hidden_layers
        ropes = {self.rope(layer) for layer in range(count)}
        longest = max(self.max_position_embeddings, *(rope.max_length for rope in ropes))
        default = min(rope.beyond[0] if rope.beyond else longest for rope in ropes)
        table, head = (
            Source(("model.embed_tokens.weight",)),
            self.linear(width, self.vocab_size, ["lm_head"]),
        )
        if self.tie_word_embeddings:
            table = Source(table.names + head.sources["weight"].names, tied=True)
            head.sources = {**head.sources, "weight": table}
        drafts = rf"|layers\.{count}\." if self.settings.get("num_nextn_predict_layers") else ""
        return Decoder(
            sizes=Sizes(self.dtype, self.vocab_size, width, count, longest, min(default, longest)),
            embedding=Operation(backend.Embedding, self.embedding_spec(), {"weight": table}),
            layers=[(self.mixer(layer), self.mlp(layer)) for layer in range(count)],
            norm=Operation(backend.Norm, self.norm(width), {"weight": self.gain("model.norm")}),
            head=head,
            tied=self.tie_word_embeddings,
            soft_cap=None,
            spare=r"rotary_emb|mtp[._]|vision_|multi_modal_" + drafts,
        )

    def embedding_spec(self) -> EmbeddingSpec:
        return EmbeddingSpec(dtype=self.dtype, vocab_size=self.vocab_size, width=self.hidden_size)

    def mixer(self, layer: int) -> Block:
        return Attention(self.qkv(layer), self.attention(layer), self.attention_output(layer))

    def mlp(self, layer: int) -> Block:
        return self.dense_mlp(layer, self.intermediate_size)

    def rope(self, layer: int) -> Rope:
        return self.rope_of(self.settings, self.head_size)

    def attention_spec(self, layer: int) -> AttentionSpec:
        return AttentionSpec(
            dtype=self.dtype,
            heads=self.num_attention_heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            scale=self.head_size**-0.5,
            qk_norm=self.norm(self.head_size) if "qk_norm" in self.features() else None,
            window=self.windows()[layer],
        )

    def attention(self, layer: int) -> Operation:
        order = self.head_order(layer)
        gains = (self.gain(path(layer, name), order) for name in self.names.qk_norms)
        sources = dict(zip(("q_norm", "k_norm"), gains, strict=True))
        sources["sinks"] = Source((path(layer, "self_attn.sinks"),))
        sources["cache_scales"] = Source((path(layer, "self_attn"),), rows=order)
        spec = self.attention_spec(layer)
        return Operation(backend.AttentionBackend, spec, sources, self.rope(layer))

    def qkv(self, layer: int) -> Operation:
        size, order = self.head_size, self.head_order(layer)
        turned = (self.num_attention_heads + self.kv_heads) * size
        outputs, rows = turned + self.kv_heads * size, None
        if order != sorted(order):
            rows = [*each_head(range(0, turned, size), order), *range(turned, outputs)]
        kv, names = self.kv_heads * size, self.names.qkv
        heights = (outputs - 2 * kv, kv, kv) if len(names) == 3 else None
        bias = "qkv_bias" in self.features()
        return self.mixer_input(layer, outputs, names, rows=rows, heights=heights, bias=bias)

    def attention_output(self, layer: int, head_size: int | None = None) -> Operation:
        inputs = self.num_attention_heads * (head_size or self.head_size)
        bias = "out_bias" in self.features()
        return self.output(layer, inputs, "self_attn.o_proj", self.names.after_mixer, bias=bias)

    def dense_mlp(self, layer: int, inner: int) -> Mlp:
        has, names = self.features(), self.names
        modules, bias = [path(layer, name) for name in names.gate_up], "mlp_bias" in has
        gating: dict[str, Any] = {"geglu" if "geglu" in has else "swiglu": True}
        norm = path(layer, names.before_mlp)
        return Mlp(
            self.linear(self.hidden_size, inner, modules, norm=norm, bias=bias, **gating),
            self.output(layer, inner, names.down, names.after_mlp, bias=bias),
        )

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def residual_scale(self) -> float:
        return 1.0

    def head_order(self, layer: int) -> list[int]:
        return self.rope(layer).order("interleaved" in self.features())

    def rope_of(self, settings: dict[str, Any], size: int) -> Rope:
        given = {**self.rope_defaults, **{k: v for k, v in settings.items() if v is not None}}
        if given.get("rope_parameters") and not settings.get("rope_scaling"):
            given.pop("rope_scaling", None)
        rope = read_settings(given, self.max_position_embeddings)
        if rope.partial_rotary_factor != 1 and "partial_rotary_factor" not in self.rope_defaults:
            raise FerruleError("partial_rotary_factor is not supported for this family")
        return Rope.of(rope, size, self.max_position_embeddings)

    def norm(self, width: int) -> NormSpec:
        return NormSpec(dtype=self.dtype, width=width, eps=self.rms_norm_eps)

    def gain(self, module: str, order: list[int] | None = None) -> Source:
        """A norm's weight."""
        offset = float("norms_from_zero" in self.features())
        return Source((f"{module}.weight",), lambda x: (x[order] if order else x) + offset)

    def mixer_input(
        self, layer: int, outputs: int, modules: Sequence[str], **more: Any
    ) -> Operation:
        paths, norm = [path(layer, name) for name in modules], path(layer, self.names.before_mixer)
        return self.linear(self.hidden_size, outputs, paths, norm=norm, **more)

    def output(
        self, layer: int, inputs: int, module: str, post_norm: str = "", **more: Any
    ) -> Operation:
        """Adds to the residual stream."""
        more |= {"post_norm": post_norm and path(layer, post_norm), "scale": self.residual_scale}
        return self.linear(inputs, self.hidden_size, [path(layer, module)], residual=True, **more)

    def linear(
        self,
        inputs: int,
        outputs: int,
        modules: Sequence[str],
        *,
        norm: str = "",
        post_norm: str = "",
        rows: Sequence[int] | None = None,
        heights: Sequence[int] | None = None,
        **features: Any,
    ) -> Operation:
        """Stacks the modules' weights, of these `heights`, and takes `rows` in that order."""

        def stack(kind: str, columns: int) -> Source:
            names = tuple(f"{module}.{kind}" for module in modules)
            shape = (sum(heights or [len(rows)]), columns) if rows else None
            return Source(names, shape=shape, rows=rows, heights=heights)

        spec = LinearSpec(
            dtype=self.dtype,
            in_features=inputs,
            out_features=outputs,
            norm=self.norm(inputs) if norm else None,
            post_norm=self.norm(outputs) if post_norm else None,
            **features,
        )
        sources = {"weight": stack("weight", inputs), "bias": stack("bias", 1)}
        gains = {"norm_weight": self.gain(norm), "post_norm_weight": self.gain(post_norm)}
        return Operation(backend.Linear, spec, sources | gains)


def path(layer: int, module: str) -> str:
    return f"model.layers.{layer}.{module}"


def each_head(starts: Sequence[int], order: Sequence[int]) -> list[int]:
    """The rows of heads that begin at `starts`, with the elements of each in this order."""
    return [start + element for start in starts for element in order]


def windows_of(layer_types: Sequence[str] | None, window: int | None) -> list[int | None]:
    return [window if kind == "sliding_attention" else None for kind in layer_types or ()]
