"""Starts a worker's other ranks on this machine, as torchrun would, and tells when one of them ends."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable

from tokenloom.config.engine import EngineOptions
from tokenloom.config.flags import secret_variables, to_arguments
from tokenloom.config.process import ProcessOptions
from tokenloom.config.worker import WorkerOptions
from tokenloom.protocol.transport import LOOPBACK
from tokenloom.serving.lifecycle import SUPERVISOR_VARIABLE, describe_exit
from tokenloom.serving.logs import log_format

log = logging.getLogger(__name__)


class Children:
    """They are new interpreters, since neither CUDA nor gRPC survives a fork. Each ends when this process does."""

    def __init__(self, options: EngineOptions, colocated: int) -> None:
        level = "debug" if log.isEnabledFor(logging.DEBUG) else "warning"  # rank 0 tells the progress for all
        process = ProcessOptions(log_level=level, log_format=log_format())
        self._arguments = to_arguments(options, process, WorkerOptions(colocated=colocated))
        self._secrets = secret_variables(options)
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, ranks: int, port: int, ended: Callable[[str], None]) -> None:
        shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        for rank in range(1, ranks):
            ours, theirs = socket.socketpair()
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank, SUPERVISOR_VARIABLE: theirs.fileno()}
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "tokenloom", "worker", *self._arguments],
                    stdin=subprocess.DEVNULL,
                    env=os.environ | self._secrets | {name: str(value) for name, value in variables.items()},
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # a Ctrl-C is for rank 0 alone
                )
            self._processes.append(process)
            threading.Thread(target=_watch, args=(rank, process, ours, ended), daemon=True).start()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()


def _watch(rank: int, process: subprocess.Popen[bytes], line: socket.socket, ended: Callable[[str], None]) -> None:
    with line, line.makefile() as reader:
        said = reader.read().strip()
    ended(f"rank {rank}: {said}" if said else f"rank {rank} {describe_exit(process.wait())}")
