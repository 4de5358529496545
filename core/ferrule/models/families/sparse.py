"""The mixture of experts that takes the place of a family's MLP."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

from ferrule import backend
from ferrule.backend import ExpertsSpec, Groups, RouterSpec
from ferrule.errors import FerruleError
from ferrule.models.blocks import Mixture
from ferrule.models.families.dense import Dense, path
from ferrule.models.operation import Operation, Source

ExpertCount = Annotated[int, msgspec.Meta(ge=0, le=2**14)]


class MixtureNames(NamedTuple):
    """Within a layer. Where there are two, the second is what transformers' own modules have."""

    router: tuple[str, ...] = ("mlp.gate",)
    correction: tuple[str, ...] = ("mlp.gate.e_score_correction_bias",)
    experts: str = "mlp.experts"
    products: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    shared: str = "mlp.shared_experts"


def mixture(
    family: Dense,
    layer: int,
    sizes: tuple[int, int, int],
    names: MixtureNames = MixtureNames(),  # noqa: B008
    *,
    shared: int = 0,
    stacked: Mapping[str, Source] | None = None,
    expert_features: Mapping[str, Any] | None = None,
    **router_features: Any,
) -> Mixture:
    """`sizes` are the number of experts, how many a token takes, and the width within each.

    `shared` is the width within an expert that all take. `stacked` are the experts' weights, if
    the checkpoint does not keep each expert apart.
    """
    (count, top_k, inner), width = sizes, family.hidden_size
    _check(count, top_k, router_features.get("groups"))
    common: dict[str, Any] = {
        "dtype": family.dtype,
        "width": width,
        "experts": count,
        "top_k": top_k,
    }
    router = RouterSpec(**common, norm=family.norm(width), **router_features)
    scale = family.residual_scale
    experts = ExpertsSpec(**common, inner=inner, scale=scale, **expert_features or {})
    sources = {
        kind: either(layer, [f"{name}.{kind}" for name in names.router])
        for kind in ("weight", "bias")
    }
    sources["norm_weight"] = family.gain(path(layer, family.names.before_mlp))
    sources["correction"] = either(layer, names.correction)
    block = Mixture(
        Operation(backend.Router, router, sources),
        Operation(backend.Experts, experts, _experts(layer, count, names, stacked or {})),
    )
    if shared:
        *gate_up, down = (f"{names.shared}.{product}" for product in names.products)
        add_shared(family, layer, block, shared, gate_up, down)
    return block


def add_shared(
    family: Dense, layer: int, block: Mixture, inner: int, gate_up: list[str], down: str
) -> None:
    modules, bias = [path(layer, name) for name in gate_up], "mlp_bias" in family.features()
    block.shared_gate_up = family.linear(family.hidden_size, inner, modules, swiglu=True, bias=bias)
    block.shared_down = family.output(layer, inner, down, bias=bias)


def either(layer: int, names: Sequence[str]) -> Source:
    """The first of these tensors that the checkpoint has."""
    first, *rest = names
    return Source((path(layer, first),), otherwise=either(layer, rest) if rest else None)


def groups_of(count: int | None, kept: int | None, best: int) -> Groups | None:
    return Groups(count, kept, best) if count and kept and kept < count else None


def _experts(
    layer: int, count: int, names: MixtureNames, stacked: Mapping[str, Source]
) -> dict[str, Source]:
    """Each apart, as most are published and as quantisers write them, or else stacked."""

    def source(role: str, products: tuple[str, ...]) -> Source:
        prefix = path(layer, names.experts)
        each = (f"{prefix}.{i}.{product}.weight" for i in range(count) for product in products)
        apart = Source(tuple(each))
        if role in stacked:
            return _or_else(stacked[role], apart)
        return _or_else(apart, Source((path(layer, f"mlp.experts.{role}_proj"),)))

    parts = {"gate_up": names.products[:2], "down": names.products[2:]}
    return {**stacked, **{role: source(role, products) for role, products in parts.items()}}


def _or_else(first: Source, last: Source) -> Source:
    return first._replace(otherwise=_or_else(first.otherwise, last) if first.otherwise else last)


def _check(count: int, top_k: int, groups: Groups | None) -> None:
    if groups and (count % groups.number or count // groups.number < groups.best):
        raise FerruleError(f"n_group={groups.number} does not divide {count} experts into groups")
    if top_k > (choices := count // groups.number * groups.kept if groups else count):
        raise FerruleError(
            f"num_experts_per_tok is {top_k}, but a token has {choices} to choose from"
        )


def transposed(module: str) -> dict[str, Source]:
    """Stacked experts whose weights are [experts, inputs, outputs]."""
    return {
        role: Source((f"{module}.{role}_proj",), transposed=True) for role in ("gate_up", "down")
    }
