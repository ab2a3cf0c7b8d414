"""A router process: opens its ports, follows its workers, serves, drains."""

import asyncio
import gc
import logging
import math

from tokenloom.config.process import ProcessOptions
from tokenloom.config.router import FleetOptions, RouterOptions
from tokenloom.kserve.v2 import kserve_pb2
from tokenloom.protocol.transport import MAX_REQUEST_BYTES, server_options
from tokenloom.serving.endpoints import Endpoints
from tokenloom.serving.health import Health
from tokenloom.serving.lifecycle import READY, StopSignal, start_heartbeat, tell_supervisor
from tokenloom.serving.logs import request_log
from tokenloom.serving.ports import is_loopback, stop_listening
from tokenloom.serving.tracing import start_tracer
from tokenloom.v1 import inference_pb2
from tokenloom_router.fleet.fleet import Fleet
from tokenloom_router.frontends.anthropic.routes import AnthropicRoutes
from tokenloom_router.frontends.grpc.calls import add_service
from tokenloom_router.frontends.grpc.service import InferenceService
from tokenloom_router.frontends.http.app import App
from tokenloom_router.frontends.http.description import DescriptionRoutes
from tokenloom_router.frontends.http.listener import Listener
from tokenloom_router.frontends.http.origins import Origins
from tokenloom_router.frontends.kserve.service import KServeService
from tokenloom_router.frontends.openai.routes import OpenAiRoutes
from tokenloom_router.frontends.responses.routes import ResponsesRoutes
from tokenloom_router.frontends.retrieval.routes import RetrievalRoutes
from tokenloom_router.keys import ApiKeys
from tokenloom_router.metrics import RouterMetrics
from tokenloom_router.pipeline.pipeline import Pipeline

log = logging.getLogger(__name__)

_STREAMS_PER_CONNECTION = 16_384
_DRAIN_DELAY = 5.0  # seconds, beyond loopback, where a proxy or a Service may be in front
_LONGEST_GRACE = 1e6  # seconds, since gRPC wants a number
_LAST_CALLS = 0.25  # seconds for calls on the last connections to come in
_LAST_WRITES = 1.0  # seconds for the errors of cut streams to reach their clients


async def serve(workers: FleetOptions, process: ProcessOptions, options: RouterOptions) -> None:
    stop, keys = StopSignal(), ApiKeys(options.api_keys_file, options.api_key)
    fleet, loopback = Fleet(workers, options, process.worker_token), is_loopback(process.host)
    metrics, tracer = RouterMetrics(fleet, workers.worker_metrics), start_tracer("router", process.otlp_endpoint)
    pipeline = Pipeline(fleet, keys, metrics, tracer, options)
    if options.log_prompts:
        request_log.setLevel(logging.INFO)

    # Calls that come faster than the router can refuse them pile up inside gRPC. Past this, they wait in the client.
    streams = min(max(_STREAMS_PER_CONNECTION, 4 * options.max_queue), 2**31 - 1)
    settings = [*server_options(MAX_REQUEST_BYTES), ("grpc.max_concurrent_streams", streams)]
    if options.max_connection_age:
        settings.append(("grpc.max_connection_age_ms", round(1000 * options.max_connection_age)))
    own = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
    kserve = kserve_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    endpoints = Endpoints("router", [own.full_name, kserve.full_name], process, settings, metrics.registry)
    add_service(endpoints.server, own, InferenceService(pipeline))
    add_service(endpoints.server, kserve, KServeService(pipeline, metrics, endpoints.health))
    origins = Origins(options.allowed_origins, loopback)
    apis = OpenAiRoutes(pipeline), ResponsesRoutes(pipeline), AnthropicRoutes(pipeline), RetrievalRoutes(pipeline)
    routes = {path: route for api in apis for path, route in api.table.items()}
    app = App({**routes, **DescriptionRoutes(routes).table}, metrics, keys, origins, needs_tls=bool(process.tls_cert))
    http = Listener(app, process, options)
    for files in (keys.file, fleet.dialer.tls, http.tls):
        if files:
            endpoints.watch(files)
    await endpoints.health.set("accepting", True)
    address, url = await endpoints.open(options.port), http.open()
    gc.freeze()
    start_heartbeat()
    tell_supervisor(READY)
    log.info("gRPC is on %s (--port); the OpenAI API is at %s/v1, beside /metrics (--http-port)", address, url)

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
    # Every request ends by itself: each wait for a client, a worker or a step has a timeout of its own.
    timeout = math.inf if process.drain_timeout is None else process.drain_timeout
    if options.drain_delay is None and loopback:
        # The port stays open while streams finish, so that probes see "not ready" and not "dead".
        pipeline.admission.closed = app.closed = True
        await stop.drain(busy, timeout)
    else:
        # Proxies learn of it late, and some only from a closed port.
        await stop.drain(lambda: True, _DRAIN_DELAY if options.drain_delay is None else options.drain_delay)
        stop_listening(address)
        app.closed = True  # its port stays open, for /metrics
        await stop.drain(lambda: True, _LAST_CALLS)
        closing = asyncio.create_task(endpoints.server.stop(min(timeout, _LONGEST_GRACE) + _LAST_WRITES))
        await asyncio.wait([closing], timeout=0.1)  # calls that gRPC has handed over, and that are not yet admitted
        await stop.drain(busy, timeout)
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
