"""Why a request gets no answer, as a status and as each API's error body."""

import logging
from typing import Any, Self

from ferrule.errors import EngineDeadError, FerruleError, UnavailableError

logger = logging.getLogger(__name__)

_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {413: "request_too_large", 500: "api_error", 503: "api_error"}


class Refusal(FerruleError):  # noqa: N818
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message, field)
        self.status = status

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, cls):
            return error
        if isinstance(error, EngineDeadError | UnavailableError):
            return cls(503, str(error))
        if isinstance(error, FerruleError):
            return cls(400, str(error), error.field)
        logger.error("A request met a fault in the server.", exc_info=error)
        return cls(500, "the server has failed on this request, and has logged why")

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})

    def body(self, path: str) -> dict[str, Any]:
        """In the form of the API that the path belongs to."""
        message = str(self).encode(errors="replace").decode()
        if "/v1/messages" in path:
            kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": message}}
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": message, "type": kind, "param": self.field, "code": self.status}
        }
