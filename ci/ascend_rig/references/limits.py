"""How a reference is registered, and how it states a limit."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..machine import CHIPS

Function = TypeVar("Function", bound=Callable[..., Any])

CHIP = next((chip for chip, soc in CHIPS.items() if soc == os.environ["ASCEND_RIG_SOC"]), None)
HALVES = torch.float16, torch.bfloat16
REFERENCES: dict[str, Callable[..., Any]] = {}


class LimitError(Exception):
    """No RuntimeError, which an engine could take for a full device and get around."""


def reference(name: str, *chips: str) -> Callable[[Function], Function]:
    """Registers the CPU kernel of an operator that exists on these chips."""

    def register(function: Function) -> Function:
        def checked(**arguments: Any) -> Any:
            try:
                require(CHIP in chips, f"the chip {' or '.join(chips)}")
                return function(**arguments)
            except LimitError as error:
                raise LimitError(f"{name} needs {error}") from None

        REFERENCES[name] = checked
        return function

    return register


def require(condition: object, rule: str) -> None:
    if not condition:
        raise LimitError(rule)


def require_unset(arguments: Mapping[str, object]) -> None:
    given = [name for name, value in arguments.items() if isinstance(value, Tensor | list)]
    require(not given, f"{', '.join(given)} unset, to be modelled")


def require_one_dtype(*tensors: Tensor) -> None:
    require(len({tensor.dtype for tensor in tensors}) == 1, "one dtype")
