"""`tokenloom worker`. Every command imports this file, so it imports nothing heavy."""

import importlib.util
import os
import sys

from tokenloom.errors import StartupError
from tokenloom.flags import Command
from tokenloom.options import EngineOptions, ProcessOptions, WorkerOptions
from tokenloom.serving.logs import configure_logging


def _run(engine: EngineOptions, process: ProcessOptions, worker: WorkerOptions) -> None:
    needed = ("torch", "numpy", "safetensors", "huggingface_hub", "psutil")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise StartupError(f"a worker needs {', '.join(missing)}; install tokenloom with its [worker] extra")
    import uvloop

    from tokenloom_worker.server import serve

    configure_logging("worker", process.log_level)
    status = uvloop.run(serve(engine, process, worker))
    # The engine's thread may be inside a download or a kernel, where it cannot be stopped in good order.
    sys.stderr.flush()
    os._exit(status)


COMMAND = Command("Run one worker.", (EngineOptions, ProcessOptions, WorkerOptions), _run)
