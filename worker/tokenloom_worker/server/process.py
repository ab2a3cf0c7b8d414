"""A worker process: opens its ports, loads the model, serves, drains."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from tokenloom.config.engine import EngineOptions
from tokenloom.config.process import ProcessOptions
from tokenloom.config.worker import WorkerOptions
from tokenloom.errors import StartupError
from tokenloom.imports import heavy_imports
from tokenloom.protocol.tokens import Load, TokenEvent
from tokenloom.protocol.transport import server_options
from tokenloom.serving.endpoints import Endpoints
from tokenloom.serving.lifecycle import READY, StopSignal, start_heartbeat, tell_supervisor
from tokenloom.serving.logs import adopt_logger
from tokenloom.serving.ports import listen_metrics
from tokenloom.serving.tracing import start_tracer
from tokenloom.worker.v1 import worker_pb2, worker_pb2_grpc
from tokenloom_worker.server.access import TokenCheck, peer_tls, require_credentials
from tokenloom_worker.server.collector import settle_collector
from tokenloom_worker.server.metrics import WorkerMetrics
from tokenloom_worker.server.progress import loading_progress
from tokenloom_worker.server.service import WorkerService
from tokenloom_worker.server.step_loop import StepLoop
from tokenloom_worker.server.transfers.setup import open_transfers

if TYPE_CHECKING:
    from tokenloom_worker.engine import Engine
    from tokenloom_worker.runner.pooling_engine import PoolingEngine

log = logging.getLogger(__name__)

_NOTICE = 1.5  # seconds for probes to see why a broken worker is about to go
_HAND_OVER_AFTER = 25.0  # seconds. It is within the 30 that Kubernetes gives a pod by default.


async def serve(options: EngineOptions, process: ProcessOptions, worker: WorkerOptions) -> int:
    """Returns the process's exit status."""
    require_credentials(process, worker)
    peer_tls(process, worker)  # so that a mistake shows before the model is loaded
    loop, stop, steps = asyncio.get_running_loop(), StopSignal(), StepLoop(options.stream_interval)
    start_heartbeat()
    model_name = options.served_model_name or options.model
    metrics, tracer = WorkerMetrics(model_name), start_tracer("worker", process.otlp_endpoint)
    service = WorkerService(steps, metrics, tracer, model_name, worker.role)
    name = worker_pb2.DESCRIPTOR.services_by_name["Worker"].full_name
    checks = [TokenCheck(name, process.worker_token)] if process.worker_token else []
    settings = server_options(max_request_bytes=-1)  # a message holds many prompts
    endpoints = Endpoints("worker", [name], process, settings, metrics.registry, checks)
    worker_pb2_grpc.add_WorkerServicer_to_server(service, endpoints.server)
    address = await endpoints.open(worker.port)
    metrics_url = listen_metrics(metrics.registry, process.host, worker.http_port)
    health = endpoints.health

    def broken() -> bool:
        if steps.step_seconds > options.step_timeout:
            steps.fail("a step has taken longer than --step-timeout")
        return steps.failure is not None

    def busy() -> bool:
        return service.is_busy and not broken()

    def deliver(events: Sequence[TokenEvent], load: Load) -> None:
        loop.call_soon_threadsafe(service.deliver, events, load)

    if process.log_format == "json":
        await asyncio.to_thread(_adopt_hub_logs)
    steps.start(partial(_load, options, worker.colocated, steps.fail), deliver)
    stopped: asyncio.Future[Any] = asyncio.create_task(stop.wait())
    loaded = asyncio.wrap_future(steps.loaded)
    engine = None
    try:
        await asyncio.wait([stopped, loaded], return_when=asyncio.FIRST_COMPLETED)
        if stop.asked:
            return 0
        engine = await loaded
        _join_workers(engine, steps, service, process, worker)
        _open(engine, options, service, metrics)
        await health.report(ready=True)
        tell_supervisor(READY)
        log.info("ready on %s; metrics at %s", address, metrics_url)

        events = [stopped, asyncio.wrap_future(steps.failed)]
        while not stop.asked and not broken():  # it wakes no sooner than a step can have run out of time
            patience = max(options.step_timeout - steps.step_seconds, 0.1)
            await asyncio.wait(events, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        if not broken():
            await health.report(ready=False)
            service.drain()
            if service.requests:
                log.info("draining %d requests", len(service.requests))
            await stop.drain(busy, _HAND_OVER_AFTER if process.drain_timeout is None else process.drain_timeout)
            service.hand_over()
            await stop.drain(busy)  # for those that cannot move. --step-timeout ends it if they make no progress.
        if not broken():
            return 0
        # Exiting is what makes `serve` or Kubernetes replace it.
        log.error("%s, so this worker exits", steps.failure)
        await health.report(ready=False, live=False)
        service.drain(failed=True)
        await asyncio.wait([stopped], timeout=_NOTICE)
        return 1
    finally:
        service.close()
        await endpoints.close(0.2)  # time for the last message
        await asyncio.to_thread(tracer.close)
        if engine:
            engine.close(steps.failure)


def _join_workers(
    engine: Engine | PoolingEngine,
    steps: StepLoop,
    service: WorkerService,
    process: ProcessOptions,
    worker: WorkerOptions,
) -> None:
    if engine.card.pooling:
        if worker.role != "both":
            raise StartupError(f"--role is {worker.role}, and {engine.card.name} does not generate")
        return
    service.sender = open_transfers(cast("Engine", engine), steps, service, process, worker)


def _open(
    engine: Engine | PoolingEngine, options: EngineOptions, service: WorkerService, metrics: WorkerMetrics
) -> None:
    if engine.card.pooling:
        metrics.watch_pooling(cast("PoolingEngine", engine))
        service.open(engine.card)
        return
    engine = cast("Engine", engine)
    limits, adapters = engine.scheduler.limits, engine.adapters
    metrics.watch(engine)
    if adapters is not None:
        metrics.watch_adapters(engine.card.name, lambda: adapters.use)
    cache_tokens = limits.tokens_in(limits.blocks + limits.host_blocks) if options.prefix_cache else 0
    service.open(engine.card, cache_tokens, adapters, options.keep_turns)


def _adopt_hub_logs() -> None:
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    adopt_logger("huggingface_hub")


def _load(options: EngineOptions, colocated: int, lost: Callable[[str], None]) -> Engine | PoolingEngine:
    log.info("loading %s", options.model)
    with heavy_imports():
        from tokenloom_worker.startup.engine import start_any_engine

    with loading_progress() as progress:
        engine = start_any_engine(options, colocated, progress, lost)
    settle_collector()
    return engine
