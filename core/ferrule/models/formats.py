"""Decides the format of each operation's matrices and cache."""

import dataclasses
import math
from collections.abc import Iterable

import torch

from ferrule.backend import AttentionSpec, Format, LatentSpec, LinearSpec, MatrixSpec
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.models.operation import Operation, Source
from ferrule.models.quantisation.scheme import Scheme
from ferrule.models.stores import Store, module_of
from ferrule.models.weights import saved_format, sources_in

_WHILE_LOADING = "fp8", "int8", "int4"
_FEWEST_ROWS = 16
"""A smaller matrix is a gate, which is cheap to read and costly to get wrong."""


def plan(operations: Iterable[Operation], config: EngineConfig, scheme: Scheme | None) -> None:
    """From the settings alone, so that no weights need have been fetched."""
    asked = config.quantization
    if asked and not scheme and asked not in _WHILE_LOADING:
        raise FerruleError(
            f"it is not quantised, so quantization can be {', '.join(map(repr, _WHILE_LOADING))} "
            f"but not {asked!r}"
        )
    if asked and scheme and not scheme.answers_to(asked):
        raise FerruleError(
            f"it is quantised already, as {scheme.names[0]}: leave out quantization={asked!r}"
        )
    for each in operations:
        if isinstance(spec := each.spec, MatrixSpec) and _is_worth_it(each, spec):
            form = _expected(each, scheme) if scheme else asked and _online(asked, spec)
            each.spec = dataclasses.replace(spec, format=form or None)
        if config.kv_cache_dtype.endswith("16") and spec.dtype != getattr(
            torch, config.kv_cache_dtype
        ):
            raise FerruleError(f"kv_cache_dtype={config.kv_cache_dtype!r} needs the same dtype")
        if config.cache_codes and isinstance(spec, AttentionSpec):
            each.spec = dataclasses.replace(spec, cache_codes=config.cache_codes)
        if config.cache_codes and isinstance(spec, LatentSpec):
            raise FerruleError(
                f"kv_cache_dtype={config.kv_cache_dtype!r} is not supported for latent attention"
            )


def settle(operations: Iterable[Operation], store: Store) -> list[Operation]:
    """By the tensors of a quantised checkpoint. Returns the operations that the plan had wrong.

    Where projections that share an operation differ in format, all of them are widened.
    """
    changed = []
    for each in operations:
        if store.scheme and isinstance(spec := each.spec, MatrixSpec):
            sources = sources_in(store, each)
            forms = {saved_format(sources[name], store) for name in spec.matrices}
            each.spec = dataclasses.replace(spec, format=forms.pop() if len(forms) == 1 else None)
            _add_biases(each, store)
            changed += [each] * (each.spec != spec)
    return changed


def _is_worth_it(operation: Operation, spec: MatrixSpec) -> bool:
    sizes = (shape[-2:] for shape in spec.matrices.values())
    fits = all(rows >= _FEWEST_ROWS and columns % 2 == 0 for rows, columns in sizes)
    return fits and operation.layer is not None


def _online(codes: str, spec: MatrixSpec) -> Format:
    """Without calibration, int8 is too coarse for the outliers among a layer's inputs."""
    if codes == "int4":
        columns = math.gcd(*(shape[-1] for shape in spec.matrices.values()))
        return Format("int4", max(math.gcd(columns, 128), 32), zeros=True)
    return Format("fp8", narrow_inputs=True) if codes == "fp8" else Format("int8")


def _expected(operation: Operation, scheme: Scheme) -> Format | None:
    module = module_of(next(iter(sources_in(None, operation).values())).names[0])
    return scheme.format(module, lambda _: False) if scheme.expects(module) else None


def _add_biases(operation: Operation, store: Store) -> None:
    """Smoothing can shift a norm's output, and give the layers after it biases to match."""
    if not isinstance(spec := operation.spec, LinearSpec):
        return
    sources = dict(operation.sources)
    if spec.norm and (shift := f"{module_of(sources['norm_weight'].names[0])}.bias") in store:
        sources["norm_bias"] = Source((shift,))
    has_bias = any(name in store and store.tensor(name).any() for name in sources["bias"].names)
    if not spec.bias and (has_bias or "norm_bias" in sources):
        operation.spec = dataclasses.replace(spec, bias=True)
        sources["bias"] = sources["bias"] if has_bias else Source((), torch.zeros_like)
    operation.sources = sources
