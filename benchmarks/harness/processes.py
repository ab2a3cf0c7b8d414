"""Servers as real processes on loopback, which can be signalled, measured and started again."""

import asyncio
import contextlib
import http.client
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tokenloom.cli.serve import free_ports
from tokenloom.client import Client
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom.v1.inference_pb2 import Model

TOKENLOOM = (sys.executable, "-m", "tokenloom")
# For runs in which the model's size does not matter: random weights behind a real tokenizer.
SMALL_MODEL = (str(Path(__file__).parents[1] / "small-llama"), "--load-format=dummy", f"--tokenizer={DEFAULT_MODEL}")
_DIRECT = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


async def until(condition: Callable[[], Awaitable[object]], what: str, seconds: float | None = 120) -> None:
    try:
        async with asyncio.timeout(seconds):
            while not await condition():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise TimeoutError(f"waited {seconds} s for {what}") from None


def split_cores() -> tuple[set[int], set[int]]:
    """One core for what is measured, and the others for all else."""
    first, *others = sorted(os.sched_getaffinity(0))
    if not others:
        raise SystemExit("this benchmark needs two cores")
    return {first}, set(others)


class Process:
    """Starts at once. As a context manager, it is killed at the end, with all that it has started."""

    def __init__(self, line: Sequence[str], cores: set[int] | None = None, variables: Mapping[str, str] = {}) -> None:
        self._environment = {**os.environ, **variables}
        self._line = ["taskset", "--cpu-list", ",".join(map(str, cores)), *line] if cores else line
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (self.process, *self.process.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        self._log.close()

    def start(self) -> None:
        self.process = psutil.Popen(
            self._line, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, env=self._environment
        )

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text()

    @property
    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system

    def require_running(self) -> None:
        if self.process.poll() is not None:
            raise RuntimeError(f"{' '.join(self._line)[:300]} has exited:\n{self.log[-3000:]}")

    async def serves(self, address: str, seconds: float | None = 120) -> None:
        async def check() -> bool:
            self.require_running()
            return await _serving(address)

        await until(check, f"{address} to serve", seconds)

    async def exited(self) -> int | None:
        return await asyncio.to_thread(self.process.wait, 120)


class Node(Process):
    """`tokenloom COMMAND` on free ports, which it keeps over a restart."""

    def __init__(
        self, command: str, *arguments: str, cores: set[int] | None = None, variables: Mapping[str, str] = {}
    ) -> None:
        self.port, self.http_port = free_ports(2)
        self.address = f"127.0.0.1:{self.port}"
        ports = (f"--port={self.port}", f"--http-port={self.http_port}")
        super().__init__([*TOKENLOOM, command, *arguments, *ports], cores, variables)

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


class Server(Node):
    """`tokenloom serve`: a router with its worker. `serve` makes one that is ready."""

    model: Model
    weight_bytes: float

    def child(self, role: str) -> psutil.Process:
        """The router or the worker."""
        [process] = (each for each in self.process.children() if role in each.cmdline())
        return process

    def peak_memory(self) -> dict[str, int]:
        """The most bytes that were ever resident, by role. Linux only."""
        return {role: peak_memory(self.child(role).pid) for role in ("router", "worker")}


@contextlib.contextmanager
def serve(model: str, *flags: str) -> Iterator[Server]:
    """On default flags but those given. It waits as long as a download takes. Its warnings are shown at the end."""
    with Server("serve", model, "--log-level=warning", *flags) as server:
        try:
            asyncio.run(server.serves(server.address, None))
            with Client(server.address) as client:
                server.model = client.list_models()[0]
            server.weight_bytes = asyncio.run(server.metric("tokenloom_worker_weight_bytes"))
            yield server
            server.process.send_signal(signal.SIGINT)  # so that the worker's memory is free when this returns
            server.process.wait()
        finally:
            print(server.log[-20_000:], end="", file=sys.stderr)


def peak_memory(pid: int) -> int:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


async def _serving(address: str) -> bool:
    async with grpc.aio.insecure_channel(address, _DIRECT) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)  # its type stubs lack the methods
        try:
            reply = await stub.Check(health_pb2.HealthCheckRequest(), timeout=2)
        except grpc.aio.AioRpcError:
            return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
