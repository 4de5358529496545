"""Shared fixtures. Each imports on first use, so that tests without a model start quickly."""

import os
import shutil

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

# Tiny models gain nothing from threads, and torch's spin for long on a busy machine.
# The variable is for child processes: this one has imported torch already.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama that no test may change."""
    from tests.support import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def assistant(tmp_path_factory):
    """The same, with a tokenizer and a template for thoughts and tool calls."""
    from tests.support.assistant import assistant_checkpoint

    return assistant_checkpoint(tmp_path_factory.mktemp("assistant"))


@pytest.fixture(scope="session")
def harmonist(tmp_path_factory):
    """The same, with a tokenizer and a template for Harmony."""
    from tests.support.harmony import harmony_checkpoint

    return harmony_checkpoint(tmp_path_factory.mktemp("harmonist"))


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of `tiny`, to be altered."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def oracle(tiny):
    from tests.support import Oracle

    return Oracle(tiny)


@pytest.fixture
def llm(tiny):
    from tests.support import start

    return start(tiny)


@pytest.fixture
def site(monkeypatch):
    from tests.support.plugins import Site

    return Site(monkeypatch)


@pytest.fixture(params=["eager", "graphs"])
def any_platform(request, site):
    """The name of a platform without graphs, and then of one that must replay some."""
    from tests.support.graphs import GraphPlatform

    platform = GraphPlatform()
    yield "reference" if request.param == "eager" else site.add_platform(platform)
    assert request.param == "eager" or platform.graphs.replayed
