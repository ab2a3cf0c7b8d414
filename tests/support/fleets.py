"""A router in front of workers, each a process."""

import contextlib
from pathlib import Path

from tests.support.servers import Server, eventually
from tests.support.stand_in_worker import PROGRAM


def stand_in(*arguments, weights="m", step=0.005, env=None, program=PROGRAM, **options):
    """A worker with no model. See `stand_in_worker.py`."""
    env = {"STEP": str(step), "PYTHONPATH": str(Path(__file__).parents[2]), **(env or {})}
    return Server("worker", weights, "--served-model-name=m", *arguments, program=program, env=env, **options)


@contextlib.contextmanager
def fleet(*workers, flags=(), **options):
    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(each).address for each in workers]
        router = stack.enter_context(Server("router", "--worker", *addresses, *flags, **options))
        yield router.ready(len(workers)), *workers


def running(server):
    return server.metric("tokenloom_worker_requests_running")


def requests_seen(*workers):
    """How many requests each has ended, once it has no other."""
    for worker in workers:
        eventually(worker.idle)
    return [worker.metric("tokenloom_worker_requests_total") for worker in workers]
