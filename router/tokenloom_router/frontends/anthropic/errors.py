"""Errors in Anthropic's shape and words."""

import contextlib

from tokenloom.errors import ContextLengthExceededError, NotFoundError, TokenloomError
from tokenloom.protocol.request import Caller, Request
from tokenloom.protocol.transport import status_details
from tokenloom_router.frontends.http.json_body import Json
from tokenloom_router.pipeline.pipeline import Pipeline
from tokenloom_router.pipeline.validate import conversion_limit

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def anthropic_error(error: TokenloomError, status: int) -> Json:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": status_details(error)}}


async def reworded(error: TokenloomError, request: Request, pipeline: Pipeline, caller: Caller) -> TokenloomError:
    """Claude Code compacts its history on the words for a full context, by as much as their numbers say."""
    if isinstance(error, NotFoundError) and error.param == "model":
        return NotFoundError(f"{error}. To answer to other names, start the server with --model-alias", param="model")
    if isinstance(error, ContextLengthExceededError):
        with contextlib.suppress(TokenloomError):
            card = (await pipeline.describe(caller, request.model, request.adapter)).card
            most = card.max_model_len - 1
            try:  # the pipeline stops counting once a prompt cannot fit
                count, exact = len(await pipeline.tokenize(request, caller)), ""
            except ContextLengthExceededError:
                count, exact = conversion_limit(card), "; it was not counted to its end"
            if count > most:
                return ContextLengthExceededError(f"prompt is too long: {count} tokens > {most} maximum{exact}")
    return error
