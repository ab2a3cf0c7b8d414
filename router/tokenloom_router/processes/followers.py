"""The leader's side of a router's other processes: it starts them, notices if one is lost, and leaves none behind."""

import asyncio
import contextlib
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Self

from tokenloom.errors import InternalError
from tokenloom.serving.lifecycle import SUPERVISOR_VARIABLE, describe_exit
from tokenloom_router.processes.channel import Channel
from tokenloom_router.processes.peers import PATIENCE, Peers

_FOLLOWER = (sys.executable, "-P", "-m", "tokenloom_router.follower")
_EXIT_SECONDS = 10.0


class Followers:
    """A router lives and dies as a whole, so that whatever restarts it, and its clients, need not know of its parts."""

    def __init__(self, peers: Peers, on_lost: Callable[[], None]) -> None:
        self._peers, self._on_lost = peers, on_lost
        self._started: list[tuple[subprocess.Popen[bytes], socket.socket]] = []
        self._watchers: list[asyncio.Task[None]] = []
        self._problem: str | None = None

    async def __aenter__(self) -> Self:
        environment = {name: value for name, value in os.environ.items() if name != SUPERVISOR_VARIABLE}
        for _ in range(1, self._peers.count):
            ours, theirs = socket.socketpair()
            with theirs:
                line, pipe = [*_FOLLOWER, str(theirs.fileno())], subprocess.PIPE
                process = subprocess.Popen(  # noqa: ASYNC220
                    line, stdin=pipe, stdout=pipe, env=environment, pass_fds=[theirs.fileno()]
                )
            self._started.append((process, ours))
        # Each closes its output once its imports are done. Until then the leader would get every connection.
        for process, _ in self._started:
            assert process.stdout
            with process.stdout:
                await asyncio.to_thread(process.stdout.read)
        return self

    async def set_to_work(self, *settings: object) -> None:
        """They get `settings` through a pipe, since a command line would show the secrets among them."""
        channels = [await self._peers.connect(ours) for _, ours in self._started]
        for number, ((process, _), channel) in enumerate(zip(self._started, channels, strict=True), 1):
            assert process.stdin
            with contextlib.suppress(BrokenPipeError), process.stdin:  # its watcher says why
                pickle.dump((number, *settings), process.stdin)
            self._watchers.append(asyncio.create_task(self._watch(process, channel)))

    async def __aexit__(self, kind: object, *_: object) -> None:
        if self._watchers and not kind:
            await asyncio.wait(self._watchers, timeout=_EXIT_SECONDS)
        for watcher in self._watchers:
            watcher.cancel()
        for process, _ours in self._started:
            process.kill()
            process.wait()
        if self._problem and not kind:
            raise InternalError(self._problem)

    async def _watch(self, process: subprocess.Popen[bytes], channel: Channel) -> None:
        if not await channel.watch(PATIENCE):
            process.kill()
            ending = f"was frozen for {PATIENCE:g} s"
        elif status := await asyncio.to_thread(process.wait):
            ending = describe_exit(status)
        else:
            return
        self._problem = self._problem or f"the router stopped, since its process {process.pid} {ending}"
        self._on_lost()
