"""A router process: opens its ports, follows its workers, serves, drains."""

import asyncio
import gc
import logging
import math
import os
import socket
from dataclasses import replace

from tokenloom.config.process import ProcessOptions
from tokenloom.config.router import FleetOptions, RouterOptions
from tokenloom.kserve.v2 import kserve_pb2
from tokenloom.protocol.transport import MAX_REQUEST_BYTES, GrpcOptions, server_options
from tokenloom.serving.endpoints import Endpoints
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
from tokenloom_router.processes.channel import Channel
from tokenloom_router.processes.followers import Followers
from tokenloom_router.processes.peers import PATIENCE, Consensus, Peers

log = logging.getLogger(__name__)

_STREAMS_PER_CONNECTION = 16_384
_DRAIN_DELAY = 5.0  # seconds, beyond loopback, where a proxy or a Service may be in front
_LONGEST_GRACE = 1e6  # seconds, since gRPC wants a number
# Ten times Python's. With a full queue, a full collection stops the router for over 100 ms, and finds next to nothing.
_COLLECTIONS_PER_FULL_ONE = 100
_LAST_CALLS = 0.25  # seconds for calls on the last connections to come in
_LAST_WRITES = 1.0  # seconds for the errors of cut streams to reach their clients


async def serve(workers: FleetOptions, process: ProcessOptions, options: RouterOptions) -> None:
    """Runs a router's first process, which starts the others."""
    peers = Peers(0, options.processes)
    server = _Server(peers, workers, process, options)
    async with Followers(peers, server.stop.now) as followers:
        if server.stop.asked:
            return
        port, http_port = await server.open()
        await followers.set_to_work(workers, process, replace(options, port=port, http_port=http_port))
        start_heartbeat()
        tell_supervisor(READY)
        await server.run()


async def follow(
    number: int, leader: socket.socket, workers: FleetOptions, process: ProcessOptions, options: RouterOptions
) -> None:
    """Runs one of the others."""

    async def die_with(channel: Channel) -> None:
        """At once, as the rest of a killed process would: the next router needs the ports."""
        await channel.watch(PATIENCE)
        os._exit(1)

    peers = Peers(number, options.processes)
    server = _Server(peers, workers, process, options)
    watcher = asyncio.create_task(die_with(await peers.connect(leader)))
    if process.log_level == "info":  # the leader tells of the same workers
        logging.getLogger("tokenloom_router.fleet").setLevel(logging.WARNING)
    await server.open()
    await server.run()
    watcher.cancel()


class _Server:
    def __init__(self, peers: Peers, workers: FleetOptions, process: ProcessOptions, options: RouterOptions) -> None:
        self.stop = StopSignal()
        self._peers, self._process, self._options = peers, process, options
        self._ready, self._drained = Consensus(peers, "ready"), Consensus(peers, "drained")
        peers.provide("drain", self.stop.ask)
        peers.provide("stop", self.stop.now)

        self._keys = keys = ApiKeys(options.api_keys_file, options.api_key)
        self._fleet, self._loopback = Fleet(workers, options, process.worker_token), is_loopback(process.host)
        self._metrics = metrics = RouterMetrics(self._fleet, workers.worker_metrics, peers)
        self._tracer = start_tracer("router", process.otlp_endpoint)
        self._pipeline = pipeline = Pipeline(self._fleet, keys, metrics, self._tracer, options, peers)
        if options.log_prompts:
            request_log.setLevel(logging.INFO)

        own = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
        kserve = kserve_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
        names = [own.full_name, kserve.full_name]
        self._endpoints = endpoints = Endpoints("router", names, process, _grpc_options(options), metrics.registry)
        add_service(endpoints.server, own, InferenceService(pipeline))
        add_service(endpoints.server, kserve, KServeService(pipeline, metrics, endpoints.health))

        origins = Origins(options.allowed_origins, self._loopback)
        apis = OpenAiRoutes(pipeline), ResponsesRoutes(pipeline), AnthropicRoutes(pipeline), RetrievalRoutes(pipeline)
        routes = {path: route for api in apis for path, route in api.table.items()}
        routes |= DescriptionRoutes(dict(routes)).table
        self._app = App(routes, metrics, keys, origins, needs_tls=bool(process.tls_cert))
        self._http = Listener(self._app, process, options)

    async def open(self) -> tuple[int, int]:
        """Returns the gRPC port and the HTTP port."""
        for files in (self._keys.file, self._fleet.dialer.tls, self._http.tls):
            if files:
                self._endpoints.watch(files)
        await self._endpoints.health.set("accepting", True)
        joins = not self._peers.is_leader
        self._address, url = await self._endpoints.open(self._options.port, joins), self._http.open(joins)
        gc.freeze()
        gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_PER_FULL_ONE)
        self._announce(
            f"gRPC is on {self._address} (--port); the OpenAI API is at {url}/v1, beside /metrics (--http-port)"
        )
        return int(self._address.rpartition(":")[2]), self._http.port

    async def run(self) -> None:
        jobs = self._fleet.run(), self._follow_fleet(), self._pass_on_stop()
        tasks, readiness = [*map(asyncio.create_task, jobs)], asyncio.create_task(self._report_readiness())
        await self.stop.wait()
        readiness.cancel()
        await self._drain()
        self._pipeline.end_all()
        await asyncio.gather(self._endpoints.close(_LAST_WRITES), self._http.close(_LAST_WRITES))
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, asyncio.to_thread(self._tracer.close), return_exceptions=True)

    async def _drain(self) -> None:
        stop, app, ledger, endpoints = self.stop, self._app, self._pipeline.ledger, self._endpoints

        def busy() -> bool:
            """An idle process stays for the others, which need the leader, and whose metrics need them all."""
            self._drained.vote(not (ledger.choices or app.busy))
            return not self._drained.holds

        app.ready, app.draining = False, True
        await endpoints.health.report(ready=False)
        await endpoints.health.set("accepting", False)
        if ledger.choices:
            log.info("draining %d choices", ledger.choices)
        # Every request ends by itself: each wait for a client, a worker or a step has a timeout of its own.
        timeout = math.inf if self._process.drain_timeout is None else self._process.drain_timeout
        delay = self._options.drain_delay
        if delay is None and self._loopback:
            # The port stays open while streams finish, so that probes see "not ready" and not "dead".
            ledger.closed = app.closed = True
        else:
            # Proxies learn of it late, and some only from a closed port.
            await stop.drain(lambda: True, _DRAIN_DELAY if delay is None else delay)
            stop_listening(self._address)
            app.closed = True  # its port stays open, for /metrics
            await stop.drain(lambda: True, _LAST_CALLS)
            self._closing = asyncio.create_task(endpoints.server.stop(min(timeout, _LONGEST_GRACE) + _LAST_WRITES))
            await asyncio.wait([self._closing], timeout=0.1)  # calls that gRPC has handed over, not yet admitted
        await stop.drain(busy, timeout)
        self._peers.broadcast("stop")

    async def _pass_on_stop(self) -> None:
        """A signal to any process is meant for the router."""
        await self.stop.wait()
        self._peers.broadcast("drain")
        await self.stop.wait_until_urgent()
        self._peers.broadcast("stop")

    async def _follow_fleet(self) -> None:
        fleet = self._fleet
        while True:
            for name in fleet.models:
                self._metrics.of(name)  # so that its counters are scraped at zero
            self._ready.vote(fleet.settled and any(fleet.ready()))
            await fleet.change.wait()

    async def _report_readiness(self) -> None:
        while True:
            change = self._ready.change
            if self._app.ready != (ready := self._ready.holds):
                self._app.ready = ready
                await self._endpoints.health.report(ready=ready)
                self._announce(f"ready on {self._address}" if ready else "not ready: there is no worker")
            await change.wait()

    def _announce(self, message: str) -> None:
        if self._peers.is_leader:
            log.info(message)


def _grpc_options(options: RouterOptions) -> GrpcOptions:
    # Calls that come faster than the router can refuse them pile up inside gRPC. Past this, they wait in the client.
    streams = min(max(_STREAMS_PER_CONNECTION, 4 * options.max_queue), 2**31 - 1)
    settings = [*server_options(MAX_REQUEST_BYTES, options.processes > 1), ("grpc.max_concurrent_streams", streams)]
    if options.max_connection_age:
        settings.append(("grpc.max_connection_age_ms", round(1000 * options.max_connection_age)))
    return settings
