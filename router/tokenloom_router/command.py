"""`tokenloom router`. Every command imports this file, so it imports nothing heavy."""

import sys

from tokenloom.config.flags import Command
from tokenloom.config.process import ProcessOptions
from tokenloom.config.router import FleetOptions, RouterOptions
from tokenloom.errors import StartupError
from tokenloom.imports import heavy_imports
from tokenloom.serving.logs import configure_logging


def _run(workers: FleetOptions, process: ProcessOptions, options: RouterOptions) -> None:
    if not workers.worker:
        raise StartupError("a router needs at least one --worker ADDR")
    if options.processes > 1 and sys.platform != "linux":
        raise StartupError("--processes needs Linux, which spreads a port's connections; start several routers instead")
    configure_logging("router", process.log_level, process.log_format)
    with heavy_imports():
        from tokenloom_router import event_loop
        from tokenloom_router.server import serve

    event_loop.run(serve(workers, process, options))


COMMAND = Command(
    "Run a router, which takes clients' requests and shares them among workers.",
    (FleetOptions, ProcessOptions, RouterOptions),
    _run,
    examples=("--worker 127.0.0.1:50061", "--worker dns:///workers:50061 --host 0.0.0.0"),
)
