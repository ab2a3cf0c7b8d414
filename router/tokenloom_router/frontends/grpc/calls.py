"""What every gRPC frontend does with a call: reads it and its metadata, writes to it, and ends it with a status."""

import asyncio
import contextlib
import logging
import urllib.parse
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from tokenloom.errors import InternalError, InvalidArgumentError, ResourceExhaustedError, TokenloomError
from tokenloom.protocol.request import Caller
from tokenloom.protocol.transport import CODE_KEY, PARAM_KEY, RETRY_HINT_KEY, status_details
from tokenloom_router.frontends.grpc.message_bounds import bounded_parser

log = logging.getLogger(__name__)

_MAX_PARAM_CHARACTERS = 100


def add_service(server: Any, service: ServiceDescriptor, servicer: object) -> None:
    """Unlike the generated code, it refuses a message that cannot be parsed as the client's fault."""
    handlers = {method.name: _handler(method, getattr(servicer, method.name)) for method in service.methods}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
    server.add_registered_method_handlers(service.full_name, handlers)


def _handler(method: MethodDescriptor, answer: Any) -> Any:
    parse = bounded_parser(GetMessageClass(method.input_type))
    serialize = GetMessageClass(method.output_type).SerializeToString
    if method.client_streaming:  # it parses as it reads, inside `statuses`
        return grpc.stream_stream_rpc_method_handler(answer, parse, serialize)

    async def parsed(data: bytes, context: Any) -> Any:
        try:
            request = parse(data)
        except DecodeError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, status_details(for_client(error)))
        return await answer(request, context)

    kind = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
    return kind(parsed, None, serialize)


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
    if isinstance(error, DecodeError):
        return InvalidArgumentError(f"the request is not a valid message: {error}")
    log.error("a request failed", exc_info=error)
    return InternalError("the router failed; its log has the details")


@contextlib.asynccontextmanager
async def statuses(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        await _abort(context, for_client(error))


async def _abort(context: Any, error: TokenloomError) -> None:
    try:
        await context.abort(grpc.StatusCode[error.status], status_details(error), _trailers(error))
    except grpc.aio.AbortError as abort:
        asyncio.get_running_loop().call_soon(_forget_frames, abort)
        raise


def _forget_frames(abort: Exception) -> None:
    """The call keeps this error, whose frames keep the call. That cycle would hold the request until a collection."""
    abort.__traceback__ = abort.__context__ = None


def _trailers(error: TokenloomError) -> tuple[tuple[str, str], ...]:
    trailers = {CODE_KEY: error.code}
    if error.param:  # it may be a name that the client made up, and a trailer takes only short ASCII
        trailers[PARAM_KEY] = urllib.parse.quote(error.param[:_MAX_PARAM_CHARACTERS], safe="[]", errors="replace")
    if isinstance(error, ResourceExhaustedError) and error.retry_after:
        trailers[RETRY_HINT_KEY] = str(round(error.retry_after * 1000))
    return tuple(trailers.items())
