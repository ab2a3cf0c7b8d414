"""The errors that people see. Each request error names the gRPC status that carries it."""

from collections.abc import Sequence
from typing import ClassVar


class TokenloomError(Exception):
    """An error whose message is meant for a person, and is shown without a traceback."""

    status: ClassVar[str] = "UNKNOWN"


class StartupError(TokenloomError):
    """A process cannot start with these options, files or resources."""

    def __str__(self) -> str:
        """It may quote a damaged file, and its advice comes last."""
        text = super().__str__()
        return text if len(text) <= 2900 else f"{text[:2400]} ... {text[-400:]}"


class InvalidArgumentError(TokenloomError):
    status = "INVALID_ARGUMENT"


class NotFoundError(TokenloomError):
    status = "NOT_FOUND"


class UnauthenticatedError(TokenloomError):
    status = "UNAUTHENTICATED"


class ResourceExhaustedError(TokenloomError):
    status = "RESOURCE_EXHAUSTED"

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # seconds; None if trying again will not help


class UnavailableError(TokenloomError):
    status = "UNAVAILABLE"


class DeadlineExceededError(TokenloomError):
    status = "DEADLINE_EXCEEDED"


class CancelledError(TokenloomError):
    status = "CANCELLED"


class InternalError(TokenloomError):
    status = "INTERNAL"


def quote(text: str, limit: int = 60) -> str:
    """Quotes what a client sent, cut so that the message still fits in a gRPC trailer."""
    return repr(text) if len(text) <= limit else f"{text[:limit]!r}... ({len(text)} characters)"


def some_of(names: Sequence[str], total: int) -> str:
    """Lists `names`, which are the first of `total`."""
    return ", ".join(names) + (f" and {total - len(names)} more" if total > len(names) else "")
