"""The one error that ferrule raises on purpose."""


class FerruleError(ValueError):
    """Something that the user can mend. The message names the cause and the remedy."""


def describe(error: BaseException) -> str:
    """Another library's error on one line, to be quoted as a cause."""
    message = " ".join(str(error).split())
    return message if isinstance(error, FerruleError) else f"{type(error).__name__}: {message}"
