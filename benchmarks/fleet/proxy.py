"""Restarts two routers in turn behind a real proxy, under clients that never retry."""

import asyncio
import contextlib
import itertools
import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.fleet.proxies import start_proxy
from benchmarks.harness.processes import SMALL_MODEL, Node, until
from benchmarks.harness.streams import Stream, varied_asks
from tokenloom.cli.serve import free_ports
from tokenloom.client import AsyncClient


@dataclass(frozen=True)
class Outcome:
    requests: int
    lost: Sequence[str]  # why, for each that failed or differs from its undisturbed answer
    held: Sequence[int]  # the streams that each router had just before its SIGTERM
    exits: Sequence[int | None]


async def run_restarts(model: Sequence[str], proxy: str, restarts: int, clients: int, tokens: int) -> Outcome:
    asks, lost, held, requests = varied_asks(clients, tokens), [], [], itertools.count()
    exits: list[int | None] = []
    async with contextlib.AsyncExitStack() as stack:
        worker = stack.enter_context(Node("worker", *model, "--device=cpu", "--threads=1"))
        routers = [stack.enter_context(Node("router", "--drain-delay=2", "--worker", worker.address)) for _ in range(2)]
        await asyncio.gather(*(node.ready() for node in (worker, *routers)))
        address = f"127.0.0.1:{free_ports(1)[0]}"
        await stack.enter_context(start_proxy(proxy, address, [router.address for router in routers])).serves(address)
        client = await stack.enter_async_context(AsyncClient(address, resume_timeout=0))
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
            await until(lambda: busy(router), "the proxy to use the new router")
            exits.append(status)

        async with asyncio.TaskGroup() as group:
            for index in range(clients):
                group.create_task(keep_asking(index))
            for turn in range(restarts):
                await restart(routers[turn % 2])
    return Outcome(next(requests), lost, held, exits)


async def report(proxy: str = "traefik", restarts: int = 10, clients: int = 16, tokens: int = 128) -> bool:
    outcome = await run_restarts(SMALL_MODEL, proxy, restarts, clients, tokens)
    print(f"{restarts} restarts, with {sum(outcome.held)} streams on the routers that were told to stop.")
    print(f"{outcome.requests} requests: {len(outcome.lost)} lost.", *Counter(outcome.lost).items())
    return not outcome.lost and not any(outcome.exits)
