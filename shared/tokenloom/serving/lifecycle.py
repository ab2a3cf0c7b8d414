"""How a server process learns that it should stop, and how it answers to the process that started it."""

import asyncio
import contextlib
import math
import os
import signal
import sys
from collections.abc import Callable

from tokenloom.errors import StartupError, TokenloomError

# Set by a parent: a socket on which the child writes ALIVE, READY or its start-up error. It closes if the parent dies.
SUPERVISOR_VARIABLE = "TOKENLOOM_SUPERVISOR_FD"
READY = "ready"
ALIVE = "alive"
HEARTBEAT_SECONDS = 1.0


def tell_supervisor(line: str) -> bool:
    """False if there is none to tell."""
    with contextlib.suppress(KeyError, OSError):
        os.write(int(os.environ[SUPERVISOR_VARIABLE]), f"{line}\n".encode())
        return True
    return False


def start_heartbeat() -> None:
    """Tells the supervisor again and again that this event loop runs."""

    def beat() -> None:
        tell_supervisor(ALIVE)
        asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, beat)

    if socket := os.environ.get(SUPERVISOR_VARIABLE):
        os.set_blocking(int(socket), False)  # a supervisor that is suspended reads nothing
        beat()


def when_orphaned(stop: Callable[[], None]) -> None:
    """Calls `stop` once if the supervisor dies."""

    def notice(socket: int) -> None:
        asyncio.get_running_loop().remove_reader(socket)
        stop()

    if socket := os.environ.get(SUPERVISOR_VARIABLE):
        asyncio.get_running_loop().add_reader(int(socket), notice, int(socket))


def report_error(error: TokenloomError) -> int:
    """Says it in one line, and returns the exit status."""
    message = " ".join(str(error).split())
    if not tell_supervisor(message):
        print(f"tokenloom: error: {message}", file=sys.stderr)
    return 2 if isinstance(error, StartupError) else 1


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


class StopSignal:
    """SIGTERM asks for a drain. SIGINT, or the death of `serve`, asks for a stop at once."""

    def __init__(self) -> None:
        self._asked = asyncio.Event()
        self._urgent = asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.ask)
        loop.add_signal_handler(signal.SIGINT, self.now)
        when_orphaned(self.now)

    @property
    def asked(self) -> bool:
        return self._asked.is_set()

    def ask(self) -> None:
        self._asked.set()

    def now(self) -> None:
        self._urgent.set()
        self._asked.set()

    async def wait(self) -> None:
        await self._asked.wait()

    async def wait_until_urgent(self) -> None:
        await self._urgent.wait()

    async def drain(self, busy: Callable[[], object], seconds: float = math.inf) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while busy() and not self._urgent.is_set() and loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
