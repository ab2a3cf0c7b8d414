"""`tokenloom serve`: one router and its workers on this machine."""

import contextlib
import itertools
import logging
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenloom.cli.several_models import Allotment, allot
from tokenloom.cli.supervisor import Child, supervise
from tokenloom.config.engine import EngineOptions
from tokenloom.config.flags import Command, integer, option
from tokenloom.config.process import ProcessOptions
from tokenloom.config.router import FleetOptions, RouterOptions
from tokenloom.config.worker import WorkerOptions
from tokenloom.numa import deal_workers
from tokenloom.protocol.transport import LOOPBACK
from tokenloom.serving.logs import configure_logging
from tokenloom.sizes import format_size

log = logging.getLogger(__name__)

# Seconds after which a frozen child is replaced. A worker's streams wait for the next one, but a router's are lost.
_WORKER_PATIENCE, _ROUTER_PATIENCE = 10.0, 60.0


@dataclass(frozen=True)
class ServeOptions:
    more_models: tuple[str, ...] = option(
        (), "Further models, such as to embed and to rerank. They divide the memory.", metavar="MORE", positional=True
    )
    workers: int = option(
        1, "Worker processes of each model. Unless --threads is set, they divide the cores.", integer(1, 256), "N"
    )
    pin_workers: bool = option(False, "Spread the workers over the NUMA nodes, and keep each to its node's cores.")


def _serve(engine: EngineOptions, serve: ServeOptions, process: ProcessOptions, router: RouterOptions) -> None:
    configure_logging("serve", process.log_level, process.log_format)
    engines, names = [engine], (engine.model, *serve.more_models) if serve.more_models else ()
    if names:
        log.info("planning the memory of %d models", len(names))
        _summarize(allotments := allot(engine, names, serve.workers))
        engines = [each.options for each in allotments]
    ports = free_ports(serve.workers * len(engines))
    addresses = tuple(f"{LOOPBACK}:{port}" for port in ports)
    fleet = FleetOptions(worker=addresses, expect_model=names, worker_metrics=True)
    if (router.api_key or router.api_keys_file or process.tls_client_ca) and not process.worker_token:
        # Or other users of this machine could get round the router's checks.
        process = replace(process, worker_token=(secrets.token_hex(24),))
    # Only the router faces the network.
    private = replace(process, host=LOOPBACK, tls_cert=None, tls_key=None, tls_client_ca=None, health_port=None)
    nodes = deal_workers(serve.workers) if serve.pin_workers else [None] * serve.workers
    patience = max(_WORKER_PATIENCE, 3 * router.worker_timeout)
    workers = []
    # Each model's workers may use all the cores, since those of an idle model use none.
    for (own, node), port in zip(itertools.product(engines, nodes), ports, strict=True):
        place = WorkerOptions(port, 0, serve.workers, node)
        workers.append(Child("worker", own, private, place, patience=patience, model=own.model if names else ""))
    supervise(Child("router", process, router, fleet, patience=max(_ROUTER_PATIENCE, patience)), workers)


def _summarize(allotments: Sequence[Allotment]) -> None:
    width = max(len(each.options.model) for each in allotments)
    for each in allotments:
        sizes = f"needs {format_size(each.least)}, may take {format_size(each.most)}"
        log.info("%-*s  %-8s  %s", width, each.options.model, each.task, sizes)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


COMMAND = Command(
    "Serve models on this machine: run a router and its workers, and restart one that dies or freezes.",
    (EngineOptions, ServeOptions, ProcessOptions, RouterOptions),
    _serve,
    examples=(
        "",
        "HuggingFaceTB/SmolLM2-360M-Instruct --quantize int8",
        "./my-model --host 0.0.0.0 --workers 2",
        "./my-model ./my-embedder ./my-reranker",
    ),
)
