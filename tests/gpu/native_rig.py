"""Judges the CUDA plugin's quantised linear layers, on a card."""

import dataclasses
from unittest import mock

import torch

from ferrule.backend import Linear
from ferrule.models.choice import Chooser
from ferrule.testing import numerics
from ferrule.testing.rowwise import unnormed
from ferrule_cuda.quantised import CudaQuantisedLinear
from tests.gpu import rig


def checker(spec, form, most_rows):
    """A function that judges the layer on so many rows, and gives the native kernels that ran."""
    spec, on = dataclasses.replace(spec, format=form), rig.platform("native")
    weights, chosen = numerics.random_weights(spec), Chooser(on).choose("", Linear, [spec])
    assert issubclass(chosen, CudaQuantisedLinear)
    kernel, size = numerics.loaded(chosen, spec, weights, on), (most_rows, spec.in_features)
    inputs = [
        unnormed(*size, spec.dtype) if spec.norm else numerics.random(*size, dtype=spec.dtype)
    ]
    inputs += [numerics.random(most_rows, spec.out_features, dtype=spec.dtype)] * spec.residual
    expected, allowed = numerics.Judge(Linear, spec, weights)(*inputs)

    def check(rows):
        with mock.patch.object(on.launcher, "call_native", wraps=on.launcher.call_native) as spy:
            found = [kernel(*(x[:rows].to(rig.DEVICE, copy=True) for x in inputs)) for _ in "ab"]
        assert numerics.error(found[0], expected[:rows]) < allowed, (spec, rows)
        assert torch.equal(*found)
        return {call.args[0] for call in spy.call_args_list}

    return check
