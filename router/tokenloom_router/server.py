"""A router process: opens its ports, follows its workers, serves, drains."""

import asyncio
import gc
import logging

import grpc

from tokenloom.options import FleetOptions, ProcessOptions, RouterOptions
from tokenloom.serving.health import Health
from tokenloom.serving.lifecycle import READY, StopSignal, tell_supervisor
from tokenloom.serving.ports import listen_grpc, listen_metrics
from tokenloom.transport import MAX_REQUEST_BYTES, server_options
from tokenloom.v1 import inference_pb2, inference_pb2_grpc
from tokenloom_router.fleet.fleet import Fleet
from tokenloom_router.frontends.grpc import InferenceService
from tokenloom_router.metrics import RouterMetrics
from tokenloom_router.pipeline import Pipeline

log = logging.getLogger(__name__)


async def serve(workers: FleetOptions, process: ProcessOptions, options: RouterOptions) -> None:
    stop = StopSignal()
    fleet = Fleet(workers.worker, options.worker_wait)
    metrics = RouterMetrics(fleet, workers.worker_metrics)
    pipeline = Pipeline(fleet, metrics, options)
    server = grpc.aio.server(options=server_options(MAX_REQUEST_BYTES))
    inference_pb2_grpc.add_InferenceServicer_to_server(InferenceService(pipeline), server)
    health = Health(server, inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name)
    await health.report(ready=False)
    address = listen_grpc(server, process.host, options.port)
    metrics_url = listen_metrics(metrics.registry, process.host, options.http_port)
    await server.start()
    gc.freeze()
    tell_supervisor(READY)
    log.info("listening on %s; metrics at %s", address, metrics_url)

    links = asyncio.create_task(fleet.run())
    readiness = asyncio.create_task(_follow_fleet(fleet, health, address))
    await stop.wait()

    # The port stays open while streams finish, so that probes see "not ready" and not "dead".
    readiness.cancel()
    pipeline.admission.closed = True
    await health.report(ready=False)
    await stop.drain(lambda: pipeline.admission.choices, process.drain_timeout)
    pipeline.end_all()
    await server.stop(1)
    links.cancel()
    await asyncio.gather(links, return_exceptions=True)


async def _follow_fleet(fleet: Fleet, health: Health, address: str) -> None:
    ready = False
    while True:
        change = fleet.change
        if ready != (ready := bool(fleet.ready)):
            await health.report(ready=ready)
            log.info(f"ready on {address}" if ready else "not ready: there is no worker")
        await change.wait()
