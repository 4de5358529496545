"""Plugins made on the spot, in place of those that are installed."""

import sys
from importlib.metadata import EntryPoint
from types import ModuleType

from ferrule.backend import Platform
from ferrule.hooks import API_VERSION, Probe, hookimpl


class Site:
    """It starts as a machine with no accelerator, and with only the reference platform."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.points = [EntryPoint("reference", "ferrule.reference", "ferrule")]
        monkeypatch.setattr("ferrule.discovery.entry_points", lambda group: self.points)
        monkeypatch.setattr("ferrule.discovery.SUGGESTIONS", {})
        monkeypatch.delenv("FERRULE_PLATFORM", raising=False)

    def add(self, name, **hooks):
        module = ModuleType(f"ferrule_{name}")
        vars(module).update({hook: hookimpl(function) for hook, function in hooks.items()})
        self._monkeypatch.setitem(sys.modules, module.__name__, module)
        self.points.append(EntryPoint(name, module.__name__, "ferrule"))

    def add_hardware(self, name, make=None, **found):
        """`make` starts the platform, and `found` replaces fields of the probe."""
        probe = Probe(name=name, **{"api_version": API_VERSION, "devices": ["0"]} | found)
        make = make or (lambda: CpuPlatform(name))
        self.add(name, ferrule_probe=lambda: probe, ferrule_platform=lambda: make())

    def add_platform(self, platform):
        """Returns the name to ask for."""
        self.add_hardware(platform.name, lambda: platform)
        return platform.name


class CpuPlatform(Platform):
    max_cache_bytes = 2**22

    def __init__(self, name="acme", **attributes):
        super().__init__(name, "cpu")
        vars(self).update(attributes)
