"""A platform on the CPU whose graphs are as unforgiving as a real device's.

A capture records torch's operations with the very tensors that they touched. A replay runs no
Python of the core's, so a value that was read on the host, or a tensor that moved, goes stale.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ferrule.backend import Graph, GraphBackend
from tests.support import static
from tests.support.plugins import CpuPlatform

_SYNCHRONISING = {"item", "is_nonzero", "nonzero", "_local_scalar_dense"}


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket.__name__ not in _SYNCHRONISING, f"{op} waits for the device"
        result = op(*args, **kwargs or {})
        self.calls.append((op, args, kwargs or {}, result))
        return result

    def play(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(_tensors(result), _tensors(op(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():  # neither a view nor done in place
                    old.copy_(new)


class TapedGraph(Graph):
    def __init__(self, backend, run, step):
        self._backend, self._shape = backend, step.shape
        with _Tape() as self._tape:
            self._result = run(step)

    def replay(self, step):
        backend = self._backend
        assert step.shape == self._shape
        for tensor in _tensors(backend.last_result):  # graphs share their memory
            tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
        with backend.watch(step):
            self._tape.play()
        backend.replayed.append(step.shape)
        backend.last_result = self._result
        return self._result


class TapedGraphs(GraphBackend):
    max_tokens = 64

    def __init__(self):
        self.captured, self.replayed, self.last_result = [], [], None

    def capture(self, run, step):
        self.captured.append(step.shape)
        return TapedGraph(self, run, step)

    def watch(self, step):
        """The context of each replay."""
        return contextlib.nullcontext()


class GraphPlatform(CpuPlatform):
    kernels = static.KERNELS

    def __init__(self, graphs=None, **attributes):
        super().__init__("taped", **attributes)
        self.graphs = graphs or TapedGraphs()

    def graph_backend(self):
        return self.graphs


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
