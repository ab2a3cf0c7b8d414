"""What both clients need of gRPC: a channel's options, a call's metadata, and its errors as ours."""

import contextlib
from collections.abc import Iterator
from typing import Any

import grpc

from tokenloom.errors import InvalidArgumentError, ResourceExhaustedError, RouterShutDownError, TokenloomError, refusal
from tokenloom.protocol.transport import CHANNEL_OPTIONS, CODE_KEY, PARAM_KEY, RETRY_HINT_KEY, GrpcOptions
from tokenloom.tls import ClientTls

DEFAULT_ADDRESS = "localhost:50051"
# A router that is frozen or cut off closes no connection. These pings find it, and are sent only during a call.
_KEEPALIVE: GrpcOptions = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def call_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InvalidArgumentError("the API key has characters other than printable ASCII")
    return (("authorization", f"Bearer {key}"),) if key else ()


def channel_options(address: str, tls: ClientTls | None) -> GrpcOptions:
    """gRPC would send even a call to this machine through $https_proxy."""
    local = address.removeprefix("dns:///").startswith(("localhost:", "127.", "[::1]:"))
    return [*CHANNEL_OPTIONS, *_KEEPALIVE, ("grpc.enable_http_proxy", int(not local)), *(tls.options if tls else ())]


@contextlib.contextmanager
def typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        call: Any = error  # both forms of the library raise an object that describes the call
        status, details = call.code().name, call.details() or ""
        trailers = {key: value for key, value in call.trailing_metadata() or ()}  # noqa: C416 (asyncio's is no mapping)
        param = trailers.get(PARAM_KEY)
        if status == InvalidArgumentError.status:
            raise refusal(details, param, trailers.get(CODE_KEY, "")) from error
        if trailers.get(CODE_KEY) == RouterShutDownError.code:
            raise RouterShutDownError(details) from error
        if status == ResourceExhaustedError.status:
            # In gRPC a negative or unreadable hint, which a proxy may set, means "do not retry".
            hint = trailers.get(RETRY_HINT_KEY, "")
            raise ResourceExhaustedError(details, int(hint) / 1000 if hint.isdecimal() else None) from error
        kind = next((kind for kind in TokenloomError.__subclasses__() if kind.status == status != "UNKNOWN"), None)
        raise (kind(details, param=param) if kind else TokenloomError(f"{status}: {details}")) from error
