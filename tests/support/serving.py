"""Real servers, each in a process of its own on a free port of the loopback interface."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parents[2]
PUPPET = "--logits-processors", "tests.support.puppet:Puppet"
MODEL = "tiny"


def until(condition, seconds=30):
    """Polls, and returns what the condition came to."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
    return result


class Server:
    """`ferrule serve`, as a context. `http` is its client, and `log` all that it has printed."""

    def __init__(self, model, *flags, env=None, wait=True):
        defaults = ["--port", "0", "--served-model-name", MODEL, "--dtype", "float32"]
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        with Path(self._output.name).open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "ferrule", "serve", model, *defaults, *map(str, flags)],
                cwd=ROOT,
                env=os.environ | {"FERRULE_PLATFORM": "reference"} | (env or {}),
                stdout=output,
                stderr=output,
            )
        self.url = self.http = None
        if wait:
            self.url = until(self._address, 120)
            self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    @property
    def log(self):
        return Path(self._output.name).read_text()

    @property
    def engine(self):
        """The engine's process, once it has one."""
        return until(psutil.Process(self.process.pid).children)[0]

    def openai(self, api_key="none"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)

    def anthropic(self, api_key="none"):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=api_key, max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.http:
            self.http.close()
        self.process.kill()
        self.process.wait()
        self._output.close()

    def _address(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"Listening on (\S+)\n", self.log)
        return found and found[1]
