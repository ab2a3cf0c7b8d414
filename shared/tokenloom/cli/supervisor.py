"""Keeps the processes of `tokenloom serve` running, and leaves none behind."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

from tokenloom.config.flags import options_of, secret_variables, to_arguments
from tokenloom.errors import StartupError
from tokenloom.serving.lifecycle import (
    ALIVE,
    HEARTBEAT_SECONDS,
    READY,
    SUPERVISOR_VARIABLE,
    describe_exit,
    when_orphaned,
)

log = logging.getLogger(__name__)

_MAX_FAILED_RESTARTS = 5  # in a row, without the child becoming ready
_KILL_AFTER = 5.0  # seconds after SIGINT
_STARTING_PATIENCE = 300.0  # seconds. Imports and loading can hold up a child's event loop for long.


class Child:
    def __init__(self, command: str, *options: object, patience: float, model: str = "") -> None:
        """One that is ready, and then gives no heartbeat for `patience` seconds, is killed. Problems name `model`."""
        self.command = command
        self._model = model
        self._patience = patience
        self._silence = 0.0
        self._arguments = to_arguments(*options)
        # An option that is unset here has no flag, so the child would take it from the variable that was meant for us.
        decided = {option.variable for group in options for option in options_of(type(group))}
        self._environment = {name: value for name, value in os.environ.items() if name not in decided}
        for group in options:
            self._environment |= secret_variables(group)
        self._process: asyncio.subprocess.Process | None = None
        self._lines: list[str] = []  # what the current process has said
        self._stopping = False

    async def keep_running(self) -> None:
        """Returns once the child was told to stop and has. A child that never got ready is not tried again."""
        was_ready, failures = False, 0
        while not self._stopping:
            status = await self._run_once()
            if self._stopping:
                return
            was_ready, failures = (True, 0) if READY in self._lines else (was_ready, failures + 1)
            ending = describe_exit(status)
            problem = next((line for line in self._lines if line != READY), f"the {self.command} {ending}")
            problem = named(self._model, problem)
            if not was_ready or failures > _MAX_FAILED_RESTARTS:
                raise StartupError(problem)
            log.error("%s; starting the %s again", problem, self.command)
            await asyncio.sleep(0.25 * failures)

    def stop(self, sign: signal.Signals) -> None:
        self._stopping = True
        if sign == signal.SIGINT and READY not in self._lines:
            sign = signal.SIGTERM  # it has nothing to drain, and SIGINT during its imports would print a traceback
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(sign)

    async def _run_once(self) -> int:
        self._lines = []
        ours, theirs = socket.socketpair()
        with theirs:
            # A session of its own keeps the terminal's Ctrl-C from it: the supervisor decides the order.
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "tokenloom", self.command, *self._arguments),
                stdin=subprocess.DEVNULL,
                env=self._environment | {SUPERVISOR_VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        if self._stopping:
            self.stop(signal.SIGKILL)
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        watchdog = asyncio.create_task(self._kill_if_frozen(self._process))
        try:
            async for line in reader:
                self._silence = 0
                if (said := line.decode().strip()) != ALIVE:
                    self._lines.append(said)
            return await self._process.wait()
        finally:
            watchdog.cancel()
            writer.close()

    async def _kill_if_frozen(self, process: asyncio.subprocess.Process) -> None:
        """Counts ticks and not seconds, so that a pause of the whole machine is not blamed on the child."""
        self._silence = 0
        while self._silence < (self._patience if READY in self._lines else max(self._patience, _STARTING_PATIENCE)):
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._silence += HEARTBEAT_SECONDS
        self._lines.append(f"the {self.command} was frozen for {self._silence:g} s")
        with contextlib.suppress(ProcessLookupError):
            process.kill()


def named(model: str, problem: str) -> str:
    return problem if model in problem else f"{model}: {problem}"


def supervise(router: Child, workers: Sequence[Child]) -> None:
    asyncio.run(_supervise(router, workers))


async def _supervise(router: Child, workers: Sequence[Child]) -> None:
    loop, children = asyncio.get_running_loop(), [router, *workers]

    def stop_all(sign: signal.Signals = signal.SIGINT) -> None:
        for child in children:
            child.stop(sign)
        loop.call_later(_KILL_AFTER, stop_all, signal.SIGKILL)

    loop.add_signal_handler(signal.SIGINT, stop_all)
    when_orphaned(stop_all)  # under `generate --serve`
    # The router drains first. Once it is gone, the workers have nothing left to finish.
    loop.add_signal_handler(signal.SIGTERM, router.stop, signal.SIGTERM)

    tasks = [asyncio.create_task(child.keep_running()) for child in children]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    stop_all()
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
