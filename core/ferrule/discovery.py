"""Finds the installed plugins and chooses a platform. Imports no torch."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

from ferrule.errors import FerruleError, describe
from ferrule.hooks import API_VERSION, Hooks, LoRAResolver, Probe
from ferrule.processors import resolve_processors

if TYPE_CHECKING:
    from ferrule.backend import Platform
    from ferrule.config import EngineConfig
    from ferrule.models.families import Dense
    from ferrule.processors import AdapterLogitsProcessor
    from ferrule.replies import ToolFormat

logger = logging.getLogger(__name__)

# The one place where the core knows of vendors: a driver's device file, and its plugin.
SUGGESTIONS = {
    "/dev/nvidiactl": ("an NVIDIA GPU", "cuda"),
    "/dev/kfd": ("an AMD GPU", "rocm"),
    "/dev/davinci_manager": ("an Ascend NPU", "ascend"),
}


@dataclass(frozen=True)
class Plugin:
    name: str
    package: str
    probe: Probe | None = None
    """None if the plugin brings no platform, or failed before it could say."""
    fault: str | None = None
    module: object = None


class Plugins:
    """Every installed plugin, each probed once."""

    def __init__(self, requested: str | None = None) -> None:
        self.requested = requested or os.environ.get("FERRULE_PLATFORM") or None
        self._manager = pluggy.PluginManager("ferrule")
        self._manager.add_hookspecs(Hooks)
        points = sorted(entry_points(group="ferrule"), key=lambda point: point.name)
        self.found = [self._load(point) for point in points]

    def choose(self) -> Plugin:
        """The platform that was asked for, or else the best one that found a device."""
        able = [(p.probe.priority, p) for p in self.found if p.probe and not _obstacle(p)]
        if self.requested:
            able = [pair for pair in able if pair[1].name == self.requested]
        if not able:
            what = f"platform {self.requested!r} is not" if self.requested else "no platform is"
            tried = "".join(f"\n  {p.name}: {_obstacle(p) or 'usable'}" for p in self.found)
            raise FerruleError(f"{what} available. Installed plugins:{tried or ' none'}")
        priority, best = max(able, key=lambda pair: pair[0])
        if not self.requested:
            for plugin in self.found:
                if plugin.fault and _would_beat(plugin, priority):
                    raise FerruleError(
                        f"this machine has a device for plugin {plugin.name!r}, but the plugin "
                        f"{plugin.fault}. Mend it, or go without it: --platform {best.name}"
                    )
        return best

    def verdict(self, plugin: Plugin, winner: Plugin | None) -> str:
        """Why a plugin won or lost."""
        if obstacle := _obstacle(plugin):
            return obstacle
        if self.requested:
            return "was asked for" if plugin is winner else f"{self.requested!r} was asked for"
        if winner is None:
            return "usable if asked for"
        if plugin is winner:
            return "has the highest priority of those with a device"
        return f"{winner.name!r} has a higher priority"

    def missing(self) -> list[str]:
        """A line for each kind of hardware that is present without its plugin."""
        installed = {plugin.name for plugin in self.found}
        return [
            f"This machine has {hardware}, which needs the package ferrule-{name}."
            for name, hardware in _hardware().items()
            if name not in installed
        ]

    def start(self, rank: int = 0) -> Platform:
        """Starts the chosen platform, with any kernels that other plugins add to it."""
        winner = self.choose()
        if not self.requested:
            faults = [f"Plugin {p.name!r} {p.fault}." for p in self.found if p.fault]
            for line in faults + self.missing():
                logger.warning(line)
        if not (hook := self._only(winner.module, "ferrule_platform")).get_hookimpls():
            raise FerruleError(f"plugin {winner.name!r} has no ferrule_platform with @hookimpl")
        try:
            platform: Platform = hook(rank=rank)[0]
            platform.kernels = tuple(platform.kernels)
        except Exception as error:
            raise FerruleError(
                f"platform {winner.name!r} found a device but cannot use it: {describe(error)}. "
                "To run a model on the CPU instead, pass --platform reference"
            ) from error
        for kernels in self._manager.hook.ferrule_kernels(platform=platform):
            platform.kernels = (*kernels, *platform.kernels)
        return platform

    def logits_processors(self, config: EngineConfig) -> list[type[AdapterLogitsProcessor]]:
        """The plugins', then the user's."""
        found = [cls for each in self._manager.hook.ferrule_logits_processors() for cls in each]
        return found + resolve_processors(config.logits_processors or ())

    def families(self) -> dict[str, type[Dense]]:
        return {
            name: cls
            for each in self._manager.hook.ferrule_families()
            for name, cls in each.items()
        }

    def tool_formats(self) -> list[type[ToolFormat]]:
        return [cls for each in self._manager.hook.ferrule_tool_formats() for cls in each]

    def lora_resolvers(self) -> list[LoRAResolver]:
        return [one for each in self._manager.hook.ferrule_lora_resolvers() for one in each]

    def _load(self, point: EntryPoint) -> Plugin:
        package = f"{point.dist.name} {point.dist.version}" if point.dist else point.module
        module = probe = fault = None
        try:
            module = point.load()
            self._manager.register(module, point.name)
            probe = next(iter(self._only(module, "ferrule_probe")()), None)
            fault = probe and _mismatch(probe.api_version)
        except Exception as error:
            fault = f"failed to load ({describe(error)})"
        if fault and self._manager.is_registered(module):
            self._manager.unregister(module)
        return Plugin(probe.name if probe else point.name, package, probe, fault, module)

    def _only(self, module: object, hook: str) -> pluggy.HookCaller:
        return self._manager.subset_hook_caller(hook, self._manager.get_plugins() - {module})


def _obstacle(plugin: Plugin) -> str | None:
    if plugin.fault:
        return plugin.fault
    if plugin.probe is None:
        return "adds no platform"
    return None if plugin.probe.devices else f"found no device ({plugin.probe.reason})"


def _would_beat(broken: Plugin, priority: int) -> bool:
    if broken.probe:
        return bool(broken.probe.devices) and broken.probe.priority > priority
    return priority <= 0 and broken.name in _hardware()


def _hardware() -> dict[str, str]:
    return {name: kind for path, (kind, name) in SUGGESTIONS.items() if Path(path).exists()}


def _mismatch(version: tuple[int, int]) -> str | None:
    if version[0] == API_VERSION[0] and version[1] <= API_VERSION[1]:
        return None
    theirs, ours = (f"{major}.{minor}" for major, minor in (version, API_VERSION))
    older = "the plugin" if tuple(version) < API_VERSION else "ferrule"
    return f"is written for plugin API {theirs} while ferrule has {ours} (upgrade {older})"
