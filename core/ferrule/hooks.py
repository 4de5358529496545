"""The hooks of a plugin: a module in the entry-point group `ferrule`. Imports no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import pluggy

if TYPE_CHECKING:
    from ferrule.backend import Kernel, Platform
    from ferrule.lora import LoRARequest
    from ferrule.models.families import Dense
    from ferrule.processors import AdapterLogitsProcessor
    from ferrule.replies import ToolFormat

__all__ = ["API_VERSION", "LoRAResolver", "Probe", "hookimpl"]

API_VERSION = (1, 0)
"""(major, minor) of these hooks and `ferrule.backend`. A minor step only adds what has defaults."""

hookimpl = pluggy.HookimplMarker("ferrule")
_hookspec = pluggy.HookspecMarker("ferrule")


@dataclass(frozen=True, kw_only=True)
class Probe:
    """What a hardware plugin found on this machine."""

    name: str
    api_version: tuple[int, int]
    """The version that the plugin was written for, spelled out rather than imported."""
    priority: int = 100
    """Of the plugins that found devices, the highest wins. The reference platform has 0."""
    devices: Sequence[str] = ()
    """Ids as the vendor writes them: indices, UUIDs or paths."""
    reason: str = ""
    """Why there are no devices."""


class LoRAResolver(Protocol):
    async def resolve_lora(self, base_model_name: str, lora_name: str) -> LoRARequest | None:
        """The adapter of this name, or None. The name is a client's, so it may be any text.

        It runs on the server's event loop. A `FerruleError` reaches the client.
        """


class Hooks:
    """A hardware plugin implements the first two. Any package may implement the others."""

    @_hookspec
    def ferrule_probe(self) -> Probe:
        """Looks for devices. Is cheap, imports no torch or vendor library, and starts nothing."""
        raise NotImplementedError

    @_hookspec
    def ferrule_platform(self, rank: int) -> Platform:
        """Starts the device of a rank on this host, or raises an error that says why it cannot.

        Only the winner is asked.
        """
        raise NotImplementedError

    @_hookspec
    def ferrule_kernels(self, platform: Platform) -> Sequence[type[Kernel[Any]]]:
        """Kernels to try before the platform's own."""
        raise NotImplementedError

    @_hookspec
    def ferrule_families(self) -> Mapping[str, type[Dense]]:
        """Model families by `model_type`, which go before ferrule's own."""
        raise NotImplementedError

    @_hookspec
    def ferrule_logits_processors(self) -> Sequence[type[AdapterLogitsProcessor]]:
        """Logits processors to add to every engine."""
        raise NotImplementedError

    @_hookspec
    def ferrule_tool_formats(self) -> Sequence[type[ToolFormat]]:
        """Ways in which models write tool calls, for the server to try before its own."""
        raise NotImplementedError

    @_hookspec
    def ferrule_lora_resolvers(self) -> Sequence[LoRAResolver]:
        """What a server with `enable_lora` asks, in order, about an unknown `model`."""
        raise NotImplementedError
