"""Runs functions in processes of their own, so that a crash, a hang or a broken CUDA context costs only that one.

The processes are forked, which saves each the import of torch. So the caller must not have used the GPU.
"""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Self

GRACE = 5  # seconds from SIGINT to SIGKILL, in which a process can say where it was and stop its servers
_FORK = multiprocessing.get_context("fork")

Task = Callable[[], object]


def run_limited(task: Task, seconds: float, log: Path) -> str:
    """Returns how it ended: "ok", or else why not. Its output is added to `log`."""

    def child() -> None:
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
        sys.stdout = sys.stderr = log.open("a", buffering=1)
        for stream in (1, 2):
            os.dup2(sys.stdout.fileno(), stream)
        task()

    def signal_group(number: int) -> None:
        assert process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)

    (process := _FORK.Process(target=child)).start()
    try:
        process.join(seconds)
        return "timed out" if process.exitcode is None else _ending(process)
    finally:
        signal_group(signal.SIGINT)
        process.join(GRACE)
        signal_group(signal.SIGKILL)
        process.join(GRACE)


def run_parallel(tasks: Mapping[str, Task]) -> dict[str, str]:
    """One for each core at a time. Returns how those ended that failed."""
    waiting, running, failed = list(tasks), dict[str, BaseProcess](), {}
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            name = waiting.pop(0)
            running[name] = _FORK.Process(target=tasks[name], name=name)
            running[name].start()
        ended = wait([process.sentinel for process in running.values()])
        for name in [name for name, process in running.items() if process.sentinel in ended]:
            (process := running.pop(name)).join()
            if process.exitcode:
                failed[name] = _ending(process)
    return failed


class GpuTurns:
    """Within this context, many processes may use the GPU to compile and prepare. They take turns to be timed."""

    def __init__(self, folder: Path) -> None:
        self._lock = (folder / "gpu.lock").open("w")

    def __enter__(self) -> Self:
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        return self

    def wait_until_alone(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        self._lock.close()


def _ending(process: BaseProcess) -> str:
    status = process.exitcode or 0
    return f"crashed with {signal.Signals(-status).name}" if status < 0 else "failed" if status else "ok"
