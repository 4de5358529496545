"""API keys. They guard every path, present or future, that is not named here."""

import hashlib
import hmac
import os

from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.server.config import HttpConfig
from ferrule.server.exchange import refusing
from ferrule.server.refusals import Refusal

LIVENESS = "/health", "/ping"


def api_keys(config: HttpConfig) -> list[str]:
    """vLLM's variable counts too, so that no server loses its guard in the move."""
    from_environment = map(os.environ.get, ("FERRULE_API_KEY", "VLLM_API_KEY"))
    return config.api_key or [key for key in from_environment if key]


class RequireKey:
    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app = app
        self._digests = [_digest(os.fsencode(key)) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._is_open(scope) or self._has_key(scope):
            await self._app(scope, receive, send)
        else:
            message = "the header Authorization (Bearer KEY) or x-api-key must hold a valid API key"
            await refusing(Refusal(401, message), scope["path"])(scope, receive, send)

    def _is_open(self, scope: Scope) -> bool:
        return scope["path"].removeprefix(scope.get("root_path", "")) in LIVENESS

    def _has_key(self, scope: Scope) -> bool:
        """Compares digests, so that the time tells nothing of a key, not even its length."""
        offered = [
            _digest(value if name == b"x-api-key" else value[7:])
            for name, value in scope["headers"]
            if name == b"x-api-key"
            or (name == b"authorization" and value[:7].lower() == b"bearer ")
        ]
        return sum(hmac.compare_digest(a, b) for a in offered for b in self._digests) > 0


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()
