"""A worker process: opens its ports, loads the model, serves, drains."""

from __future__ import annotations

import asyncio
import gc
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc

from tokenloom.options import EngineOptions, ProcessOptions, WorkerOptions
from tokenloom.serving.health import Health
from tokenloom.serving.lifecycle import READY, StopSignal, tell_supervisor
from tokenloom.serving.ports import listen_grpc, listen_metrics
from tokenloom.tokens import Load, TokenEvent
from tokenloom.transport import server_options
from tokenloom.worker.v1 import worker_pb2, worker_pb2_grpc
from tokenloom_worker.metrics import WorkerMetrics
from tokenloom_worker.progress import loading_progress
from tokenloom_worker.service import WorkerService
from tokenloom_worker.step_loop import StepLoop

if TYPE_CHECKING:
    from tokenloom_worker.engine import Engine

log = logging.getLogger(__name__)

_NOTICE = 1.5  # seconds for probes to see why a broken worker is about to go


async def serve(options: EngineOptions, process: ProcessOptions, worker: WorkerOptions) -> int:
    """Returns the process's exit status."""
    loop, stop, steps = asyncio.get_running_loop(), StopSignal(), StepLoop()
    metrics = WorkerMetrics(options.served_model_name or options.model)
    service = WorkerService(steps, metrics)
    server = grpc.aio.server(options=server_options(-1))  # one message may carry many prompts
    worker_pb2_grpc.add_WorkerServicer_to_server(service, server)
    health = Health(server, worker_pb2.DESCRIPTOR.services_by_name["Worker"].full_name)
    await health.report(ready=False)
    address = listen_grpc(server, process.host, worker.port)
    metrics_url = listen_metrics(metrics.registry, process.host, worker.http_port)
    await server.start()

    def deliver(events: Sequence[TokenEvent], load: Load) -> None:
        loop.call_soon_threadsafe(service.deliver, events, load)

    steps.start(partial(_load, options, worker.colocated, steps.fail), deliver)
    stopped: asyncio.Future[Any] = asyncio.create_task(stop.wait())
    loaded = asyncio.wrap_future(steps.loaded)
    engine = None
    try:
        await asyncio.wait([stopped, loaded], return_when=asyncio.FIRST_COMPLETED)
        if stop.asked:
            return 0
        engine = await loaded
        metrics.watch(engine)
        service.open(engine.card)
        await health.report(ready=True)
        tell_supervisor(READY)
        log.info("ready on %s; metrics at %s", address, metrics_url)

        while not stop.asked:
            await asyncio.wait([stopped], timeout=0.2)
            if steps.step_seconds > options.step_timeout:
                steps.fail("a step has taken longer than --step-timeout")
            if steps.failure:
                # Exiting is what makes routers resume its requests elsewhere, and `serve` replace it.
                log.error("%s, so this worker exits", steps.failure)
                await health.report(ready=False, live=False)
                service.drain()
                await asyncio.wait([stopped], timeout=_NOTICE)
                return 1
        await health.report(ready=False)
        service.drain()
        await stop.drain(lambda: service.requests and not steps.failure, process.drain_timeout)
        return 1 if steps.failure else 0
    finally:
        await server.stop(0.2)  # time for the last message; sessions never end by themselves
        if engine:
            engine.close(steps.failure)


def _load(options: EngineOptions, colocated: int, lost: Callable[[str], None]) -> Engine:
    log.info("loading %s", options.model)
    from tokenloom_worker.startup import start_engine

    with loading_progress() as progress:
        engine = start_engine(options, colocated, progress, lost)
    gc.freeze()  # a full collection over torch's objects would pause every stream for a tenth of a second
    return engine
