"""The process of a rank other than 0. It has no port, and lives as long as rank 0 does."""

import contextlib
import logging
import os
import queue
import signal
import threading

from tokenloom.config.engine import EngineOptions
from tokenloom.config.presets import apply_preset
from tokenloom.errors import StartupError
from tokenloom.serving.lifecycle import SUPERVISOR_VARIABLE, tell_supervisor
from tokenloom_worker.loading.model import find_model
from tokenloom_worker.parallel.split import Split
from tokenloom_worker.parallel.world import World
from tokenloom_worker.runner.relay import follow
from tokenloom_worker.startup.stage import load_stage

log = logging.getLogger(__name__)


def run_rank(options: EngineOptions, split: Split, colocated: int) -> int:
    """Returns the exit status. The work runs on another thread, which may be blocked for good by then."""
    options = apply_preset(options)
    endings: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # each a reason, or None if all is well
    world = World(split, lost=endings.put, stop=lambda: endings.put(None))

    def fail(error: Exception) -> None:
        world.leave(str(error))
        endings.put(str(error))

    def work() -> None:
        try:
            with world.explaining():
                world.join()
                follow(load_stage(options, find_model(options, split), world, colocated, lambda *_: None).stage, fail)
        except StartupError as error:
            endings.put(str(error))
        except BaseException as error:
            log.exception("this rank failed")
            endings.put(repr(error))

    def outlive_parent(socket: int) -> None:
        with contextlib.suppress(OSError):
            os.read(socket, 1)
        endings.put("rank 0 has ended")

    def terminate(*_: object) -> None:
        # torchrun and Kubernetes signal every rank, but the streams that rank 0 drains need them all.
        if not world.ask_to_stop():
            endings.put(None)

    signal.signal(signal.SIGTERM, terminate)
    threading.Thread(target=work, name="steps", daemon=True).start()
    if socket := os.environ.get(SUPERVISOR_VARIABLE):
        threading.Thread(target=outlive_parent, args=(int(socket),), daemon=True).start()
    reason = endings.get()
    if reason and not tell_supervisor(reason) and not socket:
        log.error("%s, so this rank exits", reason)
    return 1 if reason else 0
