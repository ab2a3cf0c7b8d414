"""What every gRPC frontend does with a call: reads its metadata, writes to it, and ends it with a status."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import Message

from tokenloom.errors import InternalError, ResourceExhaustedError, TokenloomError
from tokenloom.request import Caller
from tokenloom.transport import RETRY_HINT_KEY, status_details

log = logging.getLogger(__name__)


def caller_of(context: Any) -> Caller:
    return Caller.from_headers(dict(context.invocation_metadata()), context.time_remaining())


async def write(context: Any, response: Message) -> None:
    try:
        await context.write(response)
    except (grpc.aio.BaseError, asyncio.InvalidStateError) as error:
        raise asyncio.CancelledError from error  # the client has gone, and gRPC has not cancelled this task yet


def for_client(error: Exception) -> TokenloomError:
    """An unexpected error goes to the log, since its text was not written for a client."""
    if isinstance(error, TokenloomError):
        return error
    log.error("a request failed", exc_info=error)
    return InternalError("the router failed; its log has the details")


@contextlib.asynccontextmanager
async def statuses(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except Exception as raised:
        error = for_client(raised)
        hint = error.retry_after if isinstance(error, ResourceExhaustedError) else None
        trailers = ((RETRY_HINT_KEY, str(round(hint * 1000))),) if hint else ()
        await context.abort(grpc.StatusCode[error.status], status_details(error), trailers)
