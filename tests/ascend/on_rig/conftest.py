"""These files are not named test_*, since only test_on_rig.py can start them on the rig."""

import pytest

pytest.register_assert_rewrite("tests.ascend.on_rig.driving")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.support import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", head_dim=128)


@pytest.fixture(scope="session")
def platform():
    from ferrule.discovery import Plugins

    return Plugins().start()


@pytest.fixture
def launches():
    """Of operators and of CANN's kernels, by name, in this test."""
    from ascend_rig.dispatch import launches

    launches.clear()
    return launches
