"""The errors that ferrule raises on purpose."""


class FerruleError(ValueError):
    """Something that the user can mend. The message names the cause and the remedy."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        """The option or parameter that is at fault, if one is."""


class UnavailableError(FerruleError):
    """The engine takes no requests for now: it sleeps, or lacks weights."""


class EngineDeadError(RuntimeError):
    """The engine's process has died, hung or been shut down, and serves no more requests."""


def describe(error: BaseException) -> str:
    """Another library's error on one line, to be quoted as a cause."""
    message = " ".join(str(error).split())
    return message if isinstance(error, FerruleError) else f"{type(error).__name__}: {message}"
