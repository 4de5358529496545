"""Real servers, each in a process of its own on a free port of the loopback interface."""

import collections
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from ferrule.server.protocols import BODIES
from ferrule.server.protocols.base import Generative

ROOT = Path(__file__).parents[2]
PUPPET = "--logits-processors", "tests.support.puppet:Puppet"
MODEL = "tiny"

FIELDS = {kind.path: set(kind.__struct_fields__) for kind in BODIES}
"""For each route that takes a body."""
GENERATING = [kind.path for kind in BODIES if issubclass(kind, Generative)]


def body_for(path, text, max_tokens=4, /, **more):
    """The least that a route takes, as a conversation where it has the choice."""
    known = FIELDS[path]
    source = next(name for name in ("messages", "input", "prompt", "tokens") if name in known)
    forms = {"messages": [{"role": "user", "content": text}], "tokens": [5]}
    limits = dict.fromkeys(known & {"max_tokens", "max_output_tokens"}, max_tokens)
    return {"model": MODEL, source: forms.get(source, text), **limits, **more}


def error_of(response, status):
    """The error in a refusal, whose body must have the form of the route's protocol."""
    assert response.status_code == status, response.text[:500]
    body = response.json()
    if "/v1/messages" in response.url.path:
        assert body["type"] == "error" and body["error"].keys() == {"type", "message"}
    else:
        assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]


def until(condition, seconds=30):
    """Polls, and returns what the condition came to."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
    return result


class Server:
    """`ferrule serve`, as a context. `http` is its client, and `log` all that it has printed."""

    def __init__(self, model, *flags, env=None, wait=True, tls=None, api_key=None):
        """`tls` (an `SSLContext`) and `api_key` are for its clients."""
        self._tls = tls
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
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
            try:
                self._wait()
            except BaseException:
                self.__exit__()
                raise

    @property
    def log(self):
        return Path(self._output.name).read_text()

    @property
    def engine(self):
        """The engine's process, once it has one."""
        return until(psutil.Process(self.process.pid).children)[0]

    def metrics(self):
        """Each metric's sum over its labels, by its name without `vllm:`."""
        sums = collections.defaultdict(float)
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                sums[sample.name.removeprefix("vllm:")] += sample.value
        return dict(sums)

    def load(self):
        """How many samples are running, and how many waiting."""
        metrics = self.metrics()
        return metrics["num_requests_running"], metrics["num_requests_waiting"]

    def is_idle(self):
        """No request is left, and none has kept a block."""
        return self.load() == (0, 0) and not self.metrics()["kv_cache_usage_perc"]

    def post_by_hand(self, path, body, missing_bytes=0):
        """The socket of a request, which holds little of the answer until it is read."""
        url, data = httpx.URL(self.url), json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.settimeout(60)
        connection.connect((url.host, url.port))
        if self._tls:
            connection = self._tls.wrap_socket(connection, server_hostname=url.host)
        headers = {
            "host": url.host,
            "content-type": "application/json",
            "content-length": len(data) + missing_bytes,
            **self._headers,
        }
        lines = [f"POST {path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        connection.sendall("\r\n".join(lines).encode() + data)
        return connection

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

    def _wait(self):
        self.url = until(self._address, 120)
        path = self.url.removeprefix("unix:") if self.url.startswith("unix:") else None
        self.http = httpx.Client(
            base_url="http://localhost" if path else self.url,
            transport=httpx.HTTPTransport(verify=self._tls or True, uds=path),
            headers=self._headers,
            timeout=60,
            trust_env=False,
        )

    def _address(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"Listening on (\S+)\n", self.log)
        return found and found[1]
