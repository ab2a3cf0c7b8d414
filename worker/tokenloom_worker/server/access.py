"""Who may call a worker. A worker checks no API key, so whoever can call it bypasses them all."""

import hmac
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from tokenloom.config.process import ProcessOptions
from tokenloom.config.worker import WorkerOptions
from tokenloom.errors import StartupError
from tokenloom.protocol.request import Caller
from tokenloom.serving.ports import is_loopback
from tokenloom.tls import ClientTls, read_authorities


def require_credentials(process: ProcessOptions, worker: WorkerOptions) -> None:
    if not (process.worker_token or process.tls_client_ca or worker.trust_network or is_loopback(process.host)):
        raise StartupError(
            f"a worker on {process.host} would serve anyone who reaches it; give it and its routers the same "
            "TOKENLOOM_WORKER_TOKEN, or require certificates with --tls-client-ca, or pass --trust-network if a mesh "
            "lets only routers reach it"
        )


def peer_tls(process: ProcessOptions, worker: WorkerOptions) -> ClientTls | None:
    """Workers are set up alike: one that serves over TLS calls others over TLS, and shows its own certificate."""
    if not process.tls_cert:
        if worker.peer_tls_ca:
            raise StartupError("--peer-tls-ca needs --tls-cert")
        return None
    if authorities := worker.peer_tls_ca or process.tls_client_ca:
        read_authorities(authorities)
    elif worker.role == "decode":
        raise StartupError("--role decode with --tls-cert needs --peer-tls-ca, to check the prefill workers")
    return ClientTls(authorities, process.tls_cert, process.tls_key)


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses every call to `service` that has none of the tokens. Health and reflection stay open."""

    def __init__(self, service: str, tokens: Sequence[str]) -> None:
        self._prefix = f"/{service}/"
        self._tokens = [token.encode() for token in tokens]

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        shown = Caller.from_headers(dict(handler_call_details.invocation_metadata)).api_key.encode()
        if handler_call_details.method.startswith(self._prefix) and not any(
            hmac.compare_digest(shown, token) for token in self._tokens
        ):
            return grpc.stream_stream_rpc_method_handler(_refuse)
        return await continuation(handler_call_details)


async def _refuse(requests: object, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the router's --worker-token is missing or not this worker's")
