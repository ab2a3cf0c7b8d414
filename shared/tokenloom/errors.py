"""The errors that people see. Each request error names the gRPC status that carries it."""

from collections.abc import Sequence
from typing import ClassVar


class TokenloomError(Exception):
    """An error whose message is meant for a person, and is shown without a traceback."""

    status: ClassVar[str] = "UNKNOWN"

    def __init__(self, message: str = "", *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the request's field at fault, such as `messages[2].role`

    @property
    def code(self) -> str:
        """A name that programs can test. A subclass that says more than its status has its own."""
        return self.status.lower()


class StartupError(TokenloomError):
    """A process cannot start with these options, files or resources."""

    def __str__(self) -> str:
        """It may quote a damaged file, and its advice comes last."""
        text = super().__str__()
        return text if len(text) <= 2900 else f"{text[:2400]} ... {text[-400:]}"


class InvalidArgumentError(TokenloomError):
    status = "INVALID_ARGUMENT"


class ContextLengthExceededError(InvalidArgumentError):
    """The prompt, or the prompt and `max_tokens` together, do not fit in the model's context."""

    code = "context_length_exceeded"


class SchemaViolationError(InvalidArgumentError):
    """The finished answer breaks a rule of its schema that a grammar cannot enforce. Another seed may do better."""

    code = "schema_violation"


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


class RouterShutDownError(UnavailableError):
    """The router stopped before the answer had ended. Another router can resume it."""

    code = "router_shut_down"


class DeadlineExceededError(TokenloomError):
    status = "DEADLINE_EXCEEDED"


class CancelledError(TokenloomError):
    status = "CANCELLED"


class InternalError(TokenloomError):
    status = "INTERNAL"


def context_exceeded(problem: str, context: int, param: str) -> ContextLengthExceededError:
    """The last sentence is OpenAI's, since LiteLLM and other clients look for those words and not for the code."""
    return ContextLengthExceededError(
        f"{problem}. This model's maximum context length is {context} tokens", param=param
    )


def refusal(message: str, param: str | None, code: str) -> InvalidArgumentError:
    """Rebuilds an error that another process sent. An empty or unknown code is the plain kind."""
    kinds = {kind.code: kind for kind in (ContextLengthExceededError, SchemaViolationError)}
    return kinds.get(code, InvalidArgumentError)(message, param=param or None)


def quote(text: str, limit: int = 60) -> str:
    """Quotes what a client sent, cut so that the message still fits in a gRPC trailer."""
    return repr(text) if len(text) <= limit else f"{text[:limit]!r}... ({len(text)} characters)"


def some_of(names: Sequence[str], total: int) -> str:
    """Lists `names`, which are the first of `total`."""
    return ", ".join(names) + (f" and {total - len(names)} more" if total > len(names) else "")
