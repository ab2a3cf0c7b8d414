"""A router process: opens its ports, follows its workers, serves, drains."""

import asyncio
import gc
import logging

from tokenloom.config.process import ProcessOptions
from tokenloom.config.router import FleetOptions, RouterOptions
from tokenloom.kserve.v2 import kserve_pb2
from tokenloom.serving.endpoints import Endpoints
from tokenloom.serving.health import Health
from tokenloom.serving.lifecycle import READY, StopSignal, tell_supervisor
from tokenloom.serving.logs import request_log
from tokenloom.serving.ports import is_loopback, stop_listening
from tokenloom.serving.tracing import start_tracer
from tokenloom.transport import MAX_REQUEST_BYTES, server_options
from tokenloom.v1 import inference_pb2
from tokenloom_router.fleet.fleet import Fleet
from tokenloom_router.frontends.grpc import InferenceService
from tokenloom_router.frontends.grpc_calls import add_service
from tokenloom_router.frontends.http.app import App
from tokenloom_router.frontends.http.listener import Listener
from tokenloom_router.frontends.http.origins import Origins
from tokenloom_router.frontends.kserve.service import KServeService
from tokenloom_router.frontends.openai.routes import OpenAiRoutes
from tokenloom_router.keys import ApiKeys
from tokenloom_router.metrics import RouterMetrics
from tokenloom_router.pipeline import Pipeline

log = logging.getLogger(__name__)

_PENDING_SECONDS = 5
_LAST_CALLS = 0.25  # seconds for calls on the last connections to come in
_LAST_WRITES = 1.0  # seconds for the errors of cut streams to reach their clients


async def serve(workers: FleetOptions, process: ProcessOptions, options: RouterOptions) -> None:
    stop, keys = StopSignal(), ApiKeys(options.api_keys_file, options.api_key)
    fleet, loopback = Fleet(workers, options, process.worker_token), is_loopback(process.host)
    metrics, tracer = RouterMetrics(fleet, workers.worker_metrics), start_tracer("router", process.otlp_endpoint)
    pipeline = Pipeline(fleet, keys, metrics, tracer, options)
    if options.log_prompts:
        request_log.setLevel(logging.INFO)

    # Calls that come faster than the router can even refuse them pile up inside gRPC, which sheds them at this age.
    settings = [*server_options(MAX_REQUEST_BYTES), ("grpc.server_max_unrequested_time_in_server", _PENDING_SECONDS)]
    if options.max_connection_age:
        settings.append(("grpc.max_connection_age_ms", round(1000 * options.max_connection_age)))
    own = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
    kserve = kserve_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    endpoints = Endpoints("router", [own.full_name, kserve.full_name], process, settings, metrics.registry)
    add_service(endpoints.server, own, InferenceService(pipeline))
    add_service(endpoints.server, kserve, KServeService(pipeline, metrics, endpoints.health))
    origins = Origins(options.allowed_origins, loopback)
    app = App(OpenAiRoutes(pipeline).table, metrics, keys, origins, needs_tls=bool(process.tls_cert))
    http = Listener(app, process, options)
    for files in (keys.file, fleet.dialer.tls, http.tls):
        if files:
            endpoints.watch(files)
    await endpoints.health.set("accepting", True)
    address, url = await endpoints.open(options.port), http.open()
    gc.freeze()
    tell_supervisor(READY)
    log.info("listening on %s; the OpenAI API is at %s/v1, and metrics at %s/metrics", address, url, url)

    links = asyncio.create_task(fleet.run())
    readiness = asyncio.create_task(_follow_fleet(fleet, metrics, endpoints.health, app, address))
    await stop.wait()

    def busy() -> int:
        return pipeline.admission.choices + app.busy

    readiness.cancel()
    app.ready, app.draining = False, True
    await endpoints.health.report(ready=False)
    await endpoints.health.set("accepting", False)
    if pipeline.admission.choices:
        log.info("draining %d choices", pipeline.admission.choices)
    if options.drain_delay is None:
        # The port stays open while streams finish, so that probes see "not ready" and not "dead".
        pipeline.admission.closed = app.closed = True
        await stop.drain(busy, process.drain_timeout)
    else:
        # Proxies learn of it late, and some only from a closed port.
        await stop.drain(lambda: True, options.drain_delay)
        stop_listening(address)
        app.closed = True  # its port stays open, for /metrics
        await stop.drain(lambda: True, _LAST_CALLS)
        closing = asyncio.create_task(endpoints.server.stop(process.drain_timeout + _LAST_WRITES))
        await asyncio.wait([closing], timeout=0.1)  # calls that gRPC has handed over, and that are not yet admitted
        await stop.drain(busy, process.drain_timeout)
    pipeline.end_all()
    await asyncio.gather(endpoints.close(_LAST_WRITES), http.close(_LAST_WRITES))
    links.cancel()
    await asyncio.gather(links, asyncio.to_thread(tracer.close), return_exceptions=True)


async def _follow_fleet(fleet: Fleet, metrics: RouterMetrics, health: Health, app: App, address: str) -> None:
    ready = False
    while True:
        change = fleet.change
        for name in fleet.models:
            metrics.of(name)  # so that its counters are scraped at zero
        if ready != (ready := fleet.settled and any(fleet.ready())):
            app.ready = ready
            await health.report(ready=ready)
            log.info(f"ready on {address}" if ready else "not ready: there is no worker")
        await change.wait()
