"""Which platform is chosen, and what is said when none can be."""

import re
import sys
from importlib.metadata import EntryPoint

import pytest

from ferrule import FerruleError
from ferrule.discovery import Plugins
from ferrule.hooks import API_VERSION
from tests.support import greedy, start
from tests.support.on_disk import install

MAJOR, MINOR = API_VERSION
OUT_OF_TREE = """
from ferrule.hooks import Probe, hookimpl

calls = []

@hookimpl
def ferrule_probe():
    return Probe(name="outsider", api_version=(1, 0), devices=["ACME-5f0c-41d7"])

@hookimpl
def ferrule_platform(rank):
    from ferrule.backend import Linear, Platform

    class Product(Linear):
        def matmul(self, x):
            calls.append(rank)
            return x @ self.weight.T

    platform = Platform("outsider", "cpu")
    platform.kernels, platform.max_cache_bytes = [Product], 2**20
    return platform
"""


def fail():
    raise OSError("libacme.so is missing")


def add_unimportable(site, name):
    site.points.append(EntryPoint(name, "no_such_vendor_library", "ferrule"))


def plug_in_hardware(monkeypatch, tmp_path, name):
    monkeypatch.setattr("ferrule.discovery.SUGGESTIONS", {str(tmp_path): ("an Acme card", name)})


def test_an_installed_package_is_found_and_serves_a_model(tiny, oracle, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path, "outsider", OUT_OF_TREE))
    oracle.check(start(tiny, platform="outsider").generate("the", greedy()), greedy())
    assert set(sys.modules.pop("ferrule_outsider").calls) == {0}


def test_the_highest_priority_with_a_device_wins_and_alone_is_started(site):
    site.add_hardware("slow", fail, priority=10)
    site.add_hardware("fast", priority=20, devices=["ACME-5f0c-41d7"])
    site.add_hardware("absent", fail, priority=30, devices=[], reason="no card")
    site.add("extras")
    plugins = Plugins()
    assert plugins.start().name == "fast"
    assert {p.name: plugins.verdict(p, plugins.choose()) for p in plugins.found} == {
        "absent": "found no device (no card)",
        "extras": "adds no platform",
        "fast": "has the highest priority of those with a device",
        "reference": "'fast' has a higher priority",
        "slow": "'fast' has a higher priority",
    }


def test_the_argument_overrides_the_environment_which_overrides_priority(site, monkeypatch):
    site.add_hardware("fast", priority=20)
    site.add_hardware("slow", priority=10)
    monkeypatch.setenv("FERRULE_PLATFORM", "slow")
    assert (Plugins().start().name, Plugins("reference").start().name) == ("slow", "reference")


def test_without_any_plugin_the_start_says_so(site):
    site.points.clear()
    with pytest.raises(FerruleError, match=r"no platform is available.*none"):
        Plugins().start()


@pytest.fixture
def useless(site):
    """Plugins that cannot serve, each with the reason that must be given."""
    add_unimportable(site, "unimportable")
    site.add("raising", ferrule_probe=fail)
    site.add("miswritten", ferrule_probe=lambda surprise: None)
    site.add_hardware("empty", devices=[], reason="no card in any slot")
    return {
        "unimportable": "no_such_vendor_library",
        "raising": "libacme.so is missing",
        "miswritten": "surprise",
        "empty": "no card in any slot",
    }


def test_plugins_that_stand_aside_harm_no_other(site, useless, caplog):
    assert Plugins().start().name == "reference"
    assert "libacme.so is missing" in caplog.text
    site.add_hardware("working")
    assert Plugins().start().name == "working"


def test_asking_for_a_useless_platform_says_why_each_failed(tiny, useless):
    for asked in useless:
        with pytest.raises(FerruleError, match=f"'{asked}' is not available") as caught:
            start(tiny, platform=asked)
        for name, reason in useless.items():
            assert re.search(f"{name}: .*{reason}", str(caught.value))


@pytest.mark.parametrize("asked", [None, "acme"])
def test_a_device_that_cannot_start_is_an_error_not_a_move_to_the_cpu(site, asked):
    site.add_hardware("acme", fail)
    with pytest.raises(FerruleError, match=r"'acme'.*libacme\.so is missing.*--platform reference"):
        Plugins(asked).start()


def test_hardware_whose_plugin_is_broken_is_an_error(site, monkeypatch, tmp_path):
    plug_in_hardware(monkeypatch, tmp_path, "acme")
    add_unimportable(site, "acme")
    with pytest.raises(FerruleError, match=r"device for plugin 'acme'.*no_such_vendor_library"):
        Plugins().start()
    assert Plugins("reference").start().name == "reference"


def test_hardware_whose_plugin_is_missing_gets_a_line(site, monkeypatch, tmp_path, caplog):
    plug_in_hardware(monkeypatch, tmp_path, "acme")
    assert Plugins().start().name == "reference"
    assert "an Acme card, which needs the package ferrule-acme" in caplog.text


@pytest.mark.parametrize("asked", [None, "acme"])
@pytest.mark.parametrize(
    ("major", "minor", "older"),
    [(MAJOR - 1, MINOR, "the plugin"), (MAJOR, MINOR + 1, "ferrule"), (MAJOR + 1, 0, "ferrule")],
)
def test_another_api_version_is_refused_with_both_named(site, asked, major, minor, older):
    site.add_hardware("acme", api_version=(major, minor))
    with pytest.raises(FerruleError, match=f"{major}.{minor}.*{MAJOR}.{MINOR}.*upgrade {older}"):
        Plugins(asked).start()


def test_a_plugin_for_an_earlier_minor_version_still_works(site, monkeypatch):
    site.add_hardware("acme")
    monkeypatch.setattr("ferrule.discovery.API_VERSION", (MAJOR, MINOR + 3))
    assert Plugins().start().name == "acme"
