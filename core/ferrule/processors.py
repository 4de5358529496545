"""The interface of a user's logits processor."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ferrule.errors import FerruleError, describe

if TYPE_CHECKING:
    import torch

    from ferrule.config import EngineConfig
    from ferrule.sampling_params import SamplingParams


class AdapterLogitsProcessor(ABC):
    """Edits the logits of the requests that ask for it, usually through `extra_args`."""

    def __init__(self, config: EngineConfig, device: torch.device, is_pin_memory: bool) -> None:
        self.device = device

    @classmethod  # noqa: B027
    def validate_params(cls, params: SamplingParams) -> None:
        """Raises ValueError to refuse a request before it is scheduled."""

    @abstractmethod
    def new_req_logits_processor(
        self, params: SamplingParams
    ) -> Callable[..., torch.Tensor] | None:
        """Returns `f([prompt_ids,] output_ids, logits) -> logits`, or None to stay out.

        `logits` is one float32 row, which `f` may change in place. This is called again when a
        preempted request resumes, so `f` should work out any state from the ids.
        """


def resolve_processors(given: Iterable[object]) -> list[type[AdapterLogitsProcessor]]:
    """Classes, from classes and from names such as 'module:Class'."""
    classes = []
    for item in given:
        try:
            found = pkgutil.resolve_name(item) if isinstance(item, str) else item
        except (ImportError, AttributeError, ValueError) as error:
            raise FerruleError(
                f"cannot import logits processor {item}: {describe(error)}"
            ) from None
        if not (isinstance(found, type) and issubclass(found, AdapterLogitsProcessor)):
            raise FerruleError(
                f"logits processor {item!r} must be a subclass of ferrule.AdapterLogitsProcessor"
            )
        classes.append(found)
    return classes
