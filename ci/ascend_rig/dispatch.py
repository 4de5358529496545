"""Gives the wheel's operators their arithmetic.

A call first goes through the wheel's own adapter, which checks the arguments, allocates the
outputs and launches a CANN kernel that does nothing. A computation on the CPU is then queued over
the same memory: torch's own kernel for an aten operator, and a reference for one of torch_npu's.
"""

import collections
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch_npu import npu

from . import streams
from .memory import host_view, place
from .references.limits import CHIP, require

launches = collections.Counter[str]()
"""By the name of the operator, and by those of the CANN kernels that its adapter chose."""

_libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "npu", "atb")}
_thread = threading.local()


def intercept(references: Mapping[str, Callable[..., Any]]) -> None:
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        namespace, _, overload = name.partition("::")
        packet, _, variant = overload.partition(".")
        overloads = getattr(getattr(torch.ops, namespace), packet, None)
        op = getattr(overloads, variant or "default", None)
        if namespace in _libraries and op:  # the wheel has a few kernels with no schema
            operator = _Operator(op, references.get(f"{namespace}::{packet}"))
            with warnings.catch_warnings(action="ignore"):  # torch warns of each replaced kernel
                _libraries[namespace].impl(
                    op, operator.call, "PrivateUse1", with_keyset=True, allow_override=True
                )


class _Operator:
    def __init__(self, op: Any, reference: Callable[..., Any] | None) -> None:
        self._op, self._reference = op, reference
        self._name: str = op._schema.name
        self._adapter: Any = torch.library.get_kernel(op, "PrivateUse1")

    def call(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "serving", False):  # an adapter's own call
            return self._adapt(keys, args, kwargs)
        _thread.serving = True
        try:
            result = self._serve(keys, args, kwargs)
        finally:
            _thread.serving = False
        streams.raise_pending()
        return result

    def _adapt(self, keys: Any, args: Any, kwargs: Any) -> Any:
        return self._adapter.call_boxed(keys, *self._numbers_as_tensors(args), **kwargs)

    def _serve(self, keys: Any, args: Any, kwargs: Any) -> Any:
        if self._reads_back(args, kwargs):
            npu.current_stream().synchronize()
            result = self._op(*tree_map(host_view, args), **tree_map(host_view, kwargs))
            return tree_map_only(Tensor, lambda tensor: tensor.contiguous().to("npu"), result)
        unseen = streams.take_kernels()
        assert not unseen, f"the wheel launched {unseen} by itself, so nothing was computed"
        result = self._adapt(keys, args, kwargs)
        kernels = streams.take_kernels()
        if kernels or self._op.namespace == "atb":  # else a view, an allocation or a plain copy
            launches.update([self._name, *kernels])
            self._queue(args, kwargs, result)
        return result

    def _queue(self, args: Any, kwargs: Any, result: Any) -> None:
        if not torch._C._should_allow_numbers_as_tensors(self._op.overloadpacket.__name__):
            args = self._numbers_as_tensors(args)
        if "copy" not in self._name:  # arguments on the host are read at launch, not at replay
            args, kwargs = tree_map_only(
                Tensor, lambda tensor: tensor.clone() if tensor.is_cpu else tensor, (args, kwargs)
            )
        args, kwargs, outputs = tree_map(host_view, (args, kwargs, tree_leaves(result)))
        for tensor in tree_leaves((args, kwargs, outputs)):
            if isinstance(tensor, Tensor):
                self._check(tensor)
        if self._name == "aten::copy_" and place(args[0]) == "NZ" and CHIP != "310P":
            # Otherwise the adapter moves the tensor to new memory, and leaves the source unread.
            require(place(args[1]) == "NZ", "aten::copy_ into NZ needs a source in NZ")

        def task() -> None:
            values = tree_leaves(self._compute(args, kwargs))
            for output, value in zip(outputs, values, strict=False):
                if isinstance(output, Tensor) and value is not None:
                    fits = (output.shape, output.dtype) == (value.shape, value.dtype)
                    assert fits or not self._reference, f"{self._name}: the wheel expects otherwise"
                    output.copy_(value)

        streams.submit(task)

    def _check(self, tensor: Tensor) -> None:
        if tensor.dtype == torch.bfloat16:
            require(npu.is_bf16_supported(), f"{self._name}: this chip has no bfloat16")
        is_fp8 = tensor.is_floating_point() and tensor.itemsize == 1
        require(not is_fp8, f"{self._name}: this chip has no fp8")
        if place(tensor) == "NZ":  # the rig keeps it row-major, which would hide a wrong reading
            readable = tensor.itemsize == 2 or tensor.dtype == torch.int8
            require(readable, f"{self._name}: NZ is read as int8 or 16-bit numbers only")

    def _compute(self, args: Any, kwargs: Any) -> Any:
        if self._op.namespace == "aten":
            return self._op(*args, **kwargs)
        assert self._reference, f"the rig has no reference for {self._name}"
        named = {argument.name: argument.default_value for argument in self._op._schema.arguments}
        return self._reference(**named | dict(zip(named, args, strict=False)) | kwargs)

    def _reads_back(self, args: Any, kwargs: Any) -> bool:
        """Whether the adapter would read a kernel's result, which no stub can supply."""
        if self._name == "aten::index":
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        if self._name == "aten::repeat_interleave" and self._op.name().endswith("Tensor"):
            return kwargs.get("output_size") is None
        return self._name == "aten::equal" or torch.Tag.dynamic_output_shape in self._op.tags

    def _numbers_as_tensors(self, args: Any) -> list[Any]:
        """The dispatcher hands Python the 1 of `x + 1` as a number, but adapters want a tensor."""
        tensor: Any = next((value for value in args if isinstance(value, Tensor)), None)
        return [
            torch.tensor(value, dtype=torch.result_type(tensor, value))
            if isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
            else value
            for argument, value in zip(self._op._schema.arguments, args, strict=False)
        ]
