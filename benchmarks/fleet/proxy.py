"""Restarts two routers in turn behind nginx, under clients that never retry."""

import asyncio
import contextlib
import itertools
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.fleet.processes import SMALL_MODEL, Node, Process, until
from benchmarks.fleet.streams import Stream, varied_asks
from benchmarks.fleet.tools import find_tool
from tokenloom.cli.serve import free_ports
from tokenloom.client import AsyncClient

_CONFIG = """
daemon off;
user {owner};
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    upstream routers {{
        server {0} fail_timeout=1s;
        server {1} fail_timeout=1s;
    }}
    server {{
        listen {address} http2;
        keepalive_requests 1000000;
        location / {{
            grpc_pass grpc://routers;
            grpc_next_upstream error timeout non_idempotent;
        }}
    }}
}}
"""


@dataclass(frozen=True)
class Outcome:
    requests: int
    lost: Sequence[str]  # why, for each that failed or differs from its undisturbed answer
    held: Sequence[int]  # the streams that each router had just before its SIGTERM
    exits: Sequence[int | None]


async def run_restarts(model: Sequence[str], restarts: int, clients: int, tokens: int) -> Outcome:
    asks, lost, held, requests = varied_asks(clients, tokens), [], [], itertools.count()
    exits: list[int | None] = []
    async with contextlib.AsyncExitStack() as stack:
        worker = stack.enter_context(Node("worker", *model, "--device=cpu", "--threads=1"))
        routers = [stack.enter_context(Node("router", "--drain-delay=0", "--worker", worker.address)) for _ in range(2)]
        await asyncio.gather(*(node.ready() for node in (worker, *routers)))
        folder, address = Path(stack.enter_context(tempfile.TemporaryDirectory())), f"127.0.0.1:{free_ports(1)[0]}"
        blanks = {"address": address, "owner": f"{folder.owner()} {folder.group()}"}
        (folder / "nginx.conf").write_text(_CONFIG.format(*(router.address for router in routers), **blanks))
        nginx = Process([find_tool("nginx"), "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"])
        await stack.enter_context(nginx).serves(address)
        client = await stack.enter_async_context(AsyncClient(address))
        expected = [Stream() for _ in asks]
        await asyncio.gather(*(stream.read(client, ask) for stream, ask in zip(expected, asks, strict=True)))

        async def keep_asking(index: int) -> None:
            while len(exits) < restarts:
                await (stream := Stream()).read(client, asks[index])
                next(requests)
                if stream.error or stream != expected[index]:
                    lost.append(stream.error or "the answer differs")

        async def busy(router: Node) -> int:
            return int(await router.metric("tokenloom_router_requests_running"))

        async def restart(router: Node) -> None:
            async with asyncio.timeout(60):
                while not (streams := await busy(router)):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
            held.append(streams)
            router.process.send_signal(signal.SIGTERM)
            status = await router.exited()
            router.start()
            await router.ready()
            await until(lambda: busy(router), "nginx to use the new router")
            exits.append(status)

        async with asyncio.TaskGroup() as group:
            for index in range(clients):
                group.create_task(keep_asking(index))
            for turn in range(restarts):
                await restart(routers[turn % 2])
    return Outcome(next(requests), lost, held, exits)


async def report(restarts: int = 10, clients: int = 16, tokens: int = 32) -> bool:
    outcome = await run_restarts(SMALL_MODEL, restarts, clients, tokens)
    print(f"{restarts} restarts, with {sum(outcome.held)} streams on the routers that were told to stop.")
    print(f"{outcome.requests} requests: {len(outcome.lost)} lost.", *set(outcome.lost))
    return not outcome.lost and not any(outcome.exits)
