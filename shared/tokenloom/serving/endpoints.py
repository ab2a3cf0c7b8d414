"""What router and worker both show to the network: gRPC with or without TLS, and health."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, Gauge

from tokenloom.config.process import ProcessOptions
from tokenloom.errors import StartupError
from tokenloom.protocol.transport import GrpcOptions, server_options
from tokenloom.serving.health import Health
from tokenloom.serving.ports import listen_grpc
from tokenloom.serving.watched import Watched
from tokenloom.tls import read_authorities, read_identity


class Endpoints:
    """Add the services to `server`, then `open`."""

    def __init__(
        self,
        role: str,
        services: list[str],
        process: ProcessOptions,
        options: GrpcOptions,
        registry: CollectorRegistry,
        interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
    ) -> None:
        self.server = grpc.aio.server(options=options, interceptors=interceptors)
        self.health = Health(self.server, *services)
        self._process = process
        self._probes: grpc.aio.Server | None = None
        self._watchers: list[asyncio.Task[None]] = []
        self._failing = Gauge(
            f"tokenloom_{role}_reload_failing",
            "1 while a changed file is unusable, in whole or in part.",
            ["file"],
            registry=registry,
        )

    def watch(self, files: Watched[Any]) -> None:
        self._failing.labels(files.name).set_function(lambda: files.failing)
        self._watchers.append(asyncio.create_task(files.follow()))

    async def open(self, port: int, joins: bool = False) -> str:
        """Returns the address. The server starts out live and not ready. It `joins` a port that is shared."""
        host = self._process.host
        await self.health.report(ready=False)
        address = listen_grpc(self.server, host, port, self._credentials(), joins=joins)
        if self._process.health_port and not joins:
            # The kubelet's probes do not speak TLS.
            self._probes = grpc.aio.server(options=server_options(4096))
            self.health.add_to(self._probes)
            listen_grpc(self._probes, host, self._process.health_port, flag="--health-port")
            await self._probes.start()
        await self.server.start()
        return address

    async def close(self, grace: float) -> None:
        await self.server.stop(grace)
        if self._probes:
            await self._probes.stop(None)
        for watcher in self._watchers:
            watcher.cancel()

    def _credentials(self) -> grpc.ServerCredentials | None:
        cert, key, ca = self._process.tls_cert, self._process.tls_key, self._process.tls_client_ca
        if not (cert or key or ca):
            return None
        if not (cert and key):
            raise StartupError("TLS needs both --tls-cert and --tls-key")

        def load() -> grpc.ServerCertificateConfiguration:
            authorities = read_authorities(ca) if ca else None
            return grpc.ssl_server_certificate_configuration([read_identity(cert, key)], authorities)

        files = Watched("tls", (cert, key, ca), load)
        self.watch(files)
        in_use = files.value

        def fetch() -> Any:
            """gRPC asks before each handshake, and takes None for no change."""
            nonlocal in_use
            before, in_use = in_use, files.value
            return None if in_use is before else in_use

        return grpc.dynamic_ssl_server_credentials(in_use, fetch, require_client_authentication=bool(ca))
