import gc

import pytest


@pytest.fixture
def uncollected():
    """A full collection walks all that other tests have imported, which would swamp a timing."""
    gc.disable()
    yield
    gc.enable()
