"""Routers and workers as real processes on loopback, which can be signalled, measured and started again."""

import asyncio
import contextlib
import http.client
import os
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, Self

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tokenloom.cli.serve import free_ports
from tokenloom.config.model import DEFAULT_MODEL

TOKENLOOM = (sys.executable, "-m", "tokenloom")
# For runs in which the model's size does not matter: random weights behind a real tokenizer.
SMALL_MODEL = (str(Path(__file__).parent / "small-llama"), "--load-format=dummy", f"--tokenizer={DEFAULT_MODEL}")
_DIRECT = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


async def until(condition: Callable[[], Awaitable[object]], what: str, seconds: float = 120) -> None:
    try:
        async with asyncio.timeout(seconds):
            while not await condition():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise TimeoutError(f"waited {seconds:g} s for {what}") from None


def split_cores() -> tuple[set[int], set[int]]:
    """One core for what is measured, and the others for all else."""
    first, *others = sorted(os.sched_getaffinity(0))
    if not others:
        raise SystemExit("this benchmark needs two cores")
    return {first}, set(others)


class Process:
    """Starts at once. As a context manager, it is killed at the end."""

    def __init__(self, line: Sequence[str], cores: set[int] | None = None) -> None:
        self._line = ["taskset", "--cpu-list", ",".join(map(str, cores)), *line] if cores else line
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()
        self._log.close()

    def start(self) -> None:
        self.process = psutil.Popen(self._line, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log)

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text()

    @property
    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system

    async def serves(self, address: str) -> None:
        async def check() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"{' '.join(self._line)[:300]} has exited:\n{self.log[-3000:]}")
            return await _serving(address)

        await until(check, f"{address} to serve")

    async def exited(self) -> int | None:
        return await asyncio.to_thread(self.process.wait, 120)


class Node(Process):
    """`tokenloom COMMAND` on free ports, which it keeps over a restart."""

    def __init__(self, command: str, *arguments: str, cores: set[int] | None = None) -> None:
        self.port, self.http_port = free_ports(2)
        self.address = f"127.0.0.1:{self.port}"
        ports = (f"--port={self.port}", f"--http-port={self.http_port}")
        super().__init__([*TOKENLOOM, command, *arguments, *ports], cores)

    async def ready(self, workers: int | None = None) -> None:
        """A router can also be asked to have this many workers."""

        async def check() -> bool:
            return workers is None or await self.metric("tokenloom_router_workers_ready") == workers

        await self.serves(self.address)
        await until(check, f"{self.address} to have {workers} workers")

    async def metric(self, name: str) -> float:
        """The sum over its series."""
        families = text_string_to_metric_families(await asyncio.to_thread(self._scrape))
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def _scrape(self) -> str:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=10)) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()


async def _serving(address: str) -> bool:
    async with grpc.aio.insecure_channel(address, _DIRECT) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)  # its type stubs lack the methods
        try:
            reply = await stub.Check(health_pb2.HealthCheckRequest(), timeout=2)
        except grpc.aio.AioRpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
