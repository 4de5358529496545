"""Starts the servers that the benchmarks load."""

import contextlib
import socket
import subprocess
import sys
import time

import uvloop

from ferrule.cli.bench.client import load, summarise


@contextlib.contextmanager
def serving(*module_and_flags, env=None):
    """Yields a function from bodies for /v1/completions to `summarise`'s figures."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    command = [sys.executable, "-m", *map(str, module_and_flags), "--port", str(address[1])]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            while not _answers(address):
                assert process.poll() is None, "the server did not start"
                time.sleep(0.05)
            yield lambda bodies, **how: _measure(address, bodies, how)
        finally:
            process.terminate()


def _answers(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def _measure(address, bodies, how):
    outcomes = uvloop.run(load(f"http://127.0.0.1:{address[1]}/v1/completions", bodies, **how))
    assert not (errors := {outcome.error for outcome in outcomes} - {None}), errors
    return summarise(outcomes)
