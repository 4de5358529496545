"""One server for all the tests that leave it as they found it."""

import pytest

from tests.support.serving import PUPPET, Server


@pytest.fixture(scope="session")
def server(assistant):
    with Server(assistant, *PUPPET) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def client(server):
    return server.openai()
