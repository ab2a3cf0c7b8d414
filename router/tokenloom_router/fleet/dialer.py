"""Opens channels to workers, with or without TLS and a token."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import grpc

from tokenloom.config.router import FleetOptions
from tokenloom.errors import StartupError
from tokenloom.protocol.transport import WORKER_CHANNEL_OPTIONS
from tokenloom.serving.watched import Watched
from tokenloom.tls import ClientTls
from tokenloom.worker.v1.worker_pb2_grpc import WorkerStub


class Dialer:
    def __init__(self, options: FleetOptions, timeout: float, tokens: Sequence[str]) -> None:
        files = options.worker_tls_ca, options.worker_tls_cert, options.worker_tls_key
        if not options.worker_tls_ca and (any(files) or options.worker_tls_name):
            raise StartupError("TLS to workers needs --worker-tls-ca")
        self.tls = Watched("worker_tls", files, ClientTls(*files).credentials) if any(files) else None
        self._metadata = (("authorization", f"Bearer {tokens[0]}"),) if tokens else ()
        self._name = options.worker_tls_name
        wait = round(1000 * max(10, 2 * timeout))
        self._options = [
            *WORKER_CHANNEL_OPTIONS,
            ("grpc.keepalive_timeout_ms", wait),
            ("grpc.http2.ping_timeout_ms", wait),
        ]

    def dial(self, address: str, host: str) -> grpc.aio.Channel:
        """`host` is the name that `address` came from."""
        if self.tls is None:
            return grpc.aio.insecure_channel(address, self._options)
        named = ClientTls(name=self.tls_name(host)).options
        return grpc.aio.secure_channel(address, self.tls.value, [*self._options, *named])

    def tls_name(self, host: str) -> str:
        """In the certificate of a worker whose address came from this name."""
        return self._name or host

    def stub(self, channel: grpc.aio.Channel) -> Any:
        """Each of its calls shows the token. gRPC's own call credentials work over TLS only."""
        stub = WorkerStub(channel)
        for name, method in vars(stub).items():
            setattr(stub, name, partial(method, metadata=self._metadata))
        return stub
