"""gRPC health and reflection. Liveness is apart from readiness, so that a loading or draining pod is not killed."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection


class Health:
    def __init__(self, server: grpc.aio.Server, *services: str) -> None:
        self.ready = False
        self._servicer = health.aio.HealthServicer()
        self._readiness_names = ("", "readiness", *services)
        self.add_to(server)
        reflection.enable_server_reflection((*services, health.SERVICE_NAME, reflection.SERVICE_NAME), server)

    def add_to(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)

    async def report(self, *, ready: bool, live: bool = True) -> None:
        self.ready = ready
        await self.set("liveness", live)
        for name in self._readiness_names:
            await self.set(name, ready)

    async def set(self, name: str, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        await self._servicer.set(name, status.SERVING if serving else status.NOT_SERVING)
