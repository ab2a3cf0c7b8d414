"""`tokenloom serve`: one router and its workers on this machine."""

import contextlib
import os
import socket
from dataclasses import dataclass, replace

from tokenloom.cli.supervisor import Child, supervise
from tokenloom.flags import Command, integer, option, secret_variables, to_arguments
from tokenloom.options import EngineOptions, FleetOptions, ProcessOptions, RouterOptions, WorkerOptions
from tokenloom.serving.logs import configure_logging
from tokenloom.transport import LOOPBACK


@dataclass(frozen=True)
class ServeOptions:
    workers: int = option(1, "Worker processes. Unless --threads is set, they divide the cores.", integer(1, 256), "N")


def _serve(engine: EngineOptions, serve: ServeOptions, process: ProcessOptions, router: RouterOptions) -> None:
    configure_logging("serve", process.log_level, process.log_format)
    os.environ |= secret_variables(engine)
    ports = free_ports(serve.workers)
    fleet = FleetOptions(worker=tuple(f"{LOOPBACK}:{port}" for port in ports), worker_metrics=True)
    # Only the router faces the network.
    private = replace(process, host=LOOPBACK, tls_cert=None, tls_key=None, tls_client_ca=None, health_port=None)
    workers = [Child("worker", to_arguments(engine, private, WorkerOptions(port, 0, serve.workers))) for port in ports]
    supervise(Child("router", to_arguments(process, router, fleet)), workers)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


COMMAND = Command(
    "Serve a model on this machine: run a router and its workers, and restart a worker that dies.",
    (EngineOptions, ServeOptions, ProcessOptions, RouterOptions),
    _serve,
    examples=("", "HuggingFaceTB/SmolLM2-360M-Instruct --quantize int8", "./my-model --host 0.0.0.0 --workers 2"),
)
