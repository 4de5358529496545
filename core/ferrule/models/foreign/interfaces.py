"""Where transformers' models call ferrule."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

RUNNING = "ferrule"
"""transformers knows no mask for this implementation, and so builds none."""
PROBING = "ferrule_probe"
"""With this one, a layer is given the rule of its mask in place of the mask."""


class Handlers(NamedTuple):
    attend: Callable[..., Tensor]
    experts: Callable[..., Tensor]


# The interfaces are global, and some models drop the keywords that could say whose call it is.
_handlers: ContextVar[Handlers] = ContextVar("handlers")


@contextlib.contextmanager
def handling(handlers: Handlers) -> Iterator[None]:
    token = _handlers.set(handlers)
    try:
        yield
    finally:
        _handlers.reset(token)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return _handlers.get().attend(module, query, key, value, attention_mask, **options), None


def _experts(module: Any, *arguments: Tensor, **named: Tensor) -> Tensor:
    return _handlers.get().experts(module, *arguments, *named.values())


AttentionInterface.register(RUNNING, _attend)
AttentionInterface.register(PROBING, _attend)
AttentionMaskInterface.register(PROBING, lambda *, mask_function, **_: mask_function)
ExpertsInterface.register(RUNNING, _experts)
