"""Reads one operation's weights from a store, in the form that its spec calls for."""

import dataclasses
import math

import torch
from torch import Tensor

from ferrule.backend import AttentionSpec, Format, MatrixSpec, Quantised, Spec, Weights
from ferrule.errors import FerruleError
from ferrule.models.operation import Operation, Source
from ferrule.models.quantisation.caches import saved_scales
from ferrule.models.quantisation.rounding import narrow
from ferrule.models.stores import Store, module_of


def weight_bytes(spec: Spec) -> int:
    shapes = spec.weight_shapes.items()
    return sum(math.prod(shape) * spec.weight_dtype(role).itemsize for role, shape in shapes)


def unquantised(spec: Spec) -> Spec:
    return dataclasses.replace(spec, format=None) if isinstance(spec, MatrixSpec) else spec


def sources_in(store: Store | None, operation: Operation) -> dict[str, Source]:
    """Of the weights that a checkpoint must have. A matrix counts as one, however it is kept."""
    spec, sources = operation.spec, operation.sources
    roles = (role for role in unquantised(spec).weight_shapes if role != "cache_scales")
    return {role: _present(sources[role], store) for role in roles}


def read_weights(operation: Operation, store: Store) -> Weights:
    """One kernel's, before it packs them. Cache scales are there only if the store has them."""
    spec, weights = operation.spec, Weights()
    for role, source in sources_in(store, operation).items():
        if isinstance(spec, MatrixSpec) and spec.format and role in spec.matrices:
            shape = spec.matrices[role]
            matrix = _as_saved(source, shape, spec.format, store)
            matrix = matrix or narrow(_plain(source, shape, spec.dtype, store), spec.format)
            weights |= matrix.map(Tensor.contiguous).as_weights(role)
        else:
            weights[role] = _plain(source, spec.weight_shapes[role], spec.weight_dtype(role), store)
    if isinstance(spec, MatrixSpec) and (shift := operation.sources.get("norm_bias")):
        # The contract's norms have no bias, so its product joins the layer's own.
        inputs = _plain(shift, spec.matrices["weight"][1:], spec.dtype, store)
        weights["bias"] += spec.widen(weights, "weight").float() @ inputs.float()
    if isinstance(spec, AttentionSpec) and spec.cache_codes:
        weights |= saved_scales(operation.sources["cache_scales"], spec, store)
    return weights


def all_names(operation: Operation) -> set[str]:
    """That any checkpoint may have for it."""
    sources = (operation.sources[role] for role in sources_in(None, operation))
    return {name for first in sources for source in _forms(first) for name in source.names}


def names_in(store: Store, operation: Operation) -> set[str]:
    return {name for source in sources_in(store, operation).values() for name in source.names}


def check_finite(operation: Operation, store: Store) -> None:
    spec = operation.spec
    is_fp8 = isinstance(spec, MatrixSpec) and spec.format and spec.format.codes == "fp8"
    for role, tensor in read_weights(operation, store).items():
        has_nan_code = is_fp8 and tensor.dtype == torch.uint8 and (tensor & 0x7F).max() == 0x7F
        if has_nan_code or (
            tensor.is_floating_point() and not torch.stack(tensor.aminmax()).isfinite().all()
        ):
            names = sources_in(store, operation).get(role, Source(())).names
            where = names[0] if len(names) == 1 else f"{operation.name} of layer {operation.layer}"
            raise FerruleError(f"in {store.title}, {where} is not finite in {spec.dtype}")


def saved_format(source: Source, store: Store) -> Format | None:
    """That which all of a matrix's parts have, if they can be stacked without widening them."""
    if source.convert or source.tied or not store.scheme:
        return None
    forms = {store.format(name) for name in source.names}
    return forms.pop() if len(forms) == 1 and source.transposed == store.scheme.transposes else None


def _plain(source: Source, shape: tuple[int, ...], dtype: torch.dtype, store: Store) -> Tensor:
    size = source.shape or shape
    size = (*size[:-2], size[-1], size[-2]) if source.transposed else size
    out = torch.empty(size, dtype=dtype, device=store.device)
    if source.tied:
        store.read_tied(source.names, out)
    elif source.names:
        store.read(source.names, out, source.heights)
    out = source.convert(out) if source.convert else out
    out = out.mT if source.transposed else out
    return _rows(source, out).reshape(shape).contiguous()


def _as_saved(
    source: Source, shape: tuple[int, ...], form: Format, store: Store
) -> Quantised | None:
    """None if no part is quantised. In an update some may not be, and those are rounded."""
    if not any(map(store.format, source.names)):
        return None
    parts, size = [_part(name, form, store) for name in source.names], source.shape or shape
    shapes = [form.shape_of(part) for part in parts]
    fits = sum(map(math.prod, shapes)) == math.prod(size) and {x[-1] for x in shapes} == {size[-1]}
    if not fits or (source.heights and [x[0] for x in shapes] != list(source.heights)):
        raise store.misfit(source.names, shapes, size)

    def stacked(field: int) -> Tensor:
        rows = torch.cat([part[field].flatten(0, -2) for part in parts])  # type: ignore[union-attr]
        return _rows(source, rows.view(*size[:-1], -1))

    matrix = Quantised(stacked(0), stacked(1), stacked(2) if form.zeros else None)
    if not form.order:
        return matrix
    orders = torch.stack([part.order for part in parts if part.order is not None])
    orders = orders.view(*size[:-2], -1, size[-1])
    if (orders != orders[..., :1, :]).any():
        raise FerruleError(
            f"{module_of(source.names[0])} and the projections beside it have the same input but "
            "not the same g_idx, which is not supported"
        )
    return matrix._replace(order=orders[..., 0, :])


def _part(name: str, form: Format, store: Store) -> Quantised:
    if (saved := store.format(name)) is None:
        return narrow(store.tensor(name).to(store.device), form)
    if dataclasses.replace(saved, narrow_inputs=form.narrow_inputs) != form:
        raise FerruleError(
            f"{module_of(name)} in {store.title} is {saved}, but the engine's is {form}: give it "
            "in that format, or unquantised"
        )
    return store.quantised(name)


def _rows(source: Source, x: Tensor) -> Tensor:
    return x if source.rows is None else x[..., list(source.rows), :]


def _forms(source: Source | None) -> list[Source]:
    return [source, *_forms(source.otherwise)] if source else []


def _present(source: Source, store: Store | None) -> Source:
    """The newest of its forms, or else the first that is there, or else the first."""
    if store is None or source.otherwise is None:
        return source
    return max(_forms(source), key=lambda x: (store.newness(x.names), x.names[0] in store))
