"""Harms workers and kills routers under live streams, and holds each stream to its undisturbed answer."""

import asyncio
import contextlib
import itertools
import signal
import statistics
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.fleet.cable import Cable
from benchmarks.harness.processes import SMALL_MODEL, Node, until
from benchmarks.harness.streams import Ask, Stream, varied_asks
from tokenloom.client import AsyncClient

KILL, FREEZE, CUT, ROLL, KILL_ROUTER = FAULTS = ("SIGKILL", "SIGSTOP", "partition", "rolling restart", "router killed")
_FAILOVERS, _RESUMED = "tokenloom_router_failovers_total", "tokenloom_router_resumed_total"
# With no time to drain, a rolled worker has to hand its streams over instead of just finishing them.
_WORKER_FLAGS = ("--device=cpu", "--threads=1", "--kv-cache-memory=64MiB", "--drain-timeout=0")


@dataclass(frozen=True)
class Fault:
    kind: str
    pauses: Sequence[float]  # one for each stream that had to move


@dataclass(frozen=True)
class Outcome:
    undisturbed: Sequence[Stream]
    disturbed: Sequence[Stream]
    faults: Sequence[Fault]

    @property
    def errors(self) -> list[str]:
        return [stream.error for stream in (*self.undisturbed, *self.disturbed) if stream.error]

    @property
    def different(self) -> list[int]:
        pairs = zip(self.undisturbed, self.disturbed, strict=True)
        return [index for index, (before, after) in enumerate(pairs) if before != after]

    def pauses(self, kind: str) -> list[float]:
        return [pause for fault in self.faults if fault.kind == kind for pause in fault.pauses]


@dataclass(frozen=True)
class _Fleet:
    routers: Sequence[Node]
    workers: Sequence[Node]
    cables: Sequence[Cable]  # from the routers to each worker
    client: AsyncClient  # of any router

    async def count(self, metric: str) -> list[float]:
        return await asyncio.gather(*(router.metric(metric) for router in self.routers))

    async def whole(self) -> None:
        await asyncio.gather(*(worker.ready() for worker in self.workers))
        await asyncio.gather(*(router.ready(workers=len(self.workers)) for router in self.routers))

    async def strike(self, kind: str, victim: int, asks: Sequence[Ask]) -> tuple[list[Stream], list[float]]:
        """Starts the streams, strikes once all have begun, and makes the fleet whole when they have ended."""
        worker, cable, streams = self.workers[victim], self.cables[victim], [Stream() for _ in asks]
        moves = _RESUMED if kind == KILL_ROUTER else _FAILOVERS
        before = await self.count(moves)
        # The salt keeps the undisturbed run's blocks from standing in for what a failover must compute again.
        reading = asyncio.gather(
            *(each.read(self.client, ask, "chaos") for each, ask in zip(streams, asks, strict=True))
        )

        async def begun() -> bool:
            return all(stream.arrivals or stream.error for stream in streams)

        await until(begun, "the streams to begin")
        struck = time.monotonic()
        if kind == KILL_ROUTER:
            running = await self.count("tokenloom_router_requests_running")
            busy = running.index(max(running))
            self.routers[busy].process.kill()
            await reading
            await self.routers[busy].exited()
            self.routers[busy].start()
            before[busy] = 0
        elif kind == CUT:
            cable.cut()
            await reading
            cable.mend()
        elif kind == FREEZE:
            worker.process.send_signal(signal.SIGSTOP)
            await reading
            worker.process.send_signal(signal.SIGCONT)
        else:
            worker.process.send_signal(signal.SIGKILL if kind == KILL else signal.SIGTERM)
            if await worker.exited() and kind == ROLL:
                raise RuntimeError(f"a worker did not exit with 0 after SIGTERM:\n{worker.log[-3000:]}")
            worker.start()
            await reading
        await self.whole()
        # A client cannot tell that its stream moved. Taking the longest pauses for theirs can only overstate them.
        moved = int(sum(await self.count(moves)) - sum(before))
        return streams, sorted((stream.longest_pause(struck) for stream in streams), reverse=True)[:moved]


@contextlib.asynccontextmanager
async def _fleet(model: Sequence[str], size: int, router_flags: Sequence[str]) -> AsyncIterator[_Fleet]:
    async with contextlib.AsyncExitStack() as held:
        workers = [held.enter_context(Node("worker", *model, *_WORKER_FLAGS)) for _ in range(size)]
        cables = [await held.enter_async_context(Cable(worker.port)) for worker in workers]
        flags = (*router_flags, "--worker", *(cable.address for cable in cables))
        routers = [held.enter_context(Node("router", *flags)) for _ in range(2)]
        client = AsyncClient("ipv4:" + ",".join(router.address for router in routers))
        fleet = _Fleet(routers, workers, cables, await held.enter_async_context(client))
        await fleet.whole()
        yield fleet


def _shares(asks: Sequence[Ask], parts: int) -> Iterator[Sequence[Ask]]:
    return (asks[len(asks) * part // parts : len(asks) * (part + 1) // parts] for part in range(parts))


async def run_chaos(
    model: Sequence[str], asks: Sequence[Ask], faults: int, workers: int, router_flags: Sequence[str] = ()
) -> Outcome:
    """The kinds of fault take turns, and each has its share of the streams. A rolling restart is of all workers."""
    undisturbed, disturbed, done = [Stream() for _ in asks], [], []
    async with _fleet(model, workers, router_flags) as fleet:
        queue = zip(undisturbed, asks, strict=True)

        async def work_through() -> None:
            for stream, ask in queue:
                await stream.read(fleet.client, ask)

        await asyncio.gather(*(work_through() for _ in range(32)))
        if any(await fleet.count(_FAILOVERS)):
            raise RuntimeError(f"a stream moved in the undisturbed run:\n{fleet.routers[0].log[-3000:]}")

        for turn, (share, kind) in enumerate(zip(_shares(asks, faults), itertools.cycle(FAULTS))):
            victims, pauses = range(workers) if kind == ROLL else [turn % workers], []
            for victim, part in zip(victims, _shares(share, len(victims)), strict=True):
                streams, paused = await fleet.strike(kind, victim, part)
                disturbed += streams
                pauses += paused
            print(f"{kind}: {len(pauses)} of {len(share)} streams moved", file=sys.stderr)
            done.append(Fault(kind, pauses))
    return Outcome(undisturbed, disturbed, done)


async def report(streams: int = 1000, faults: int = 30, workers: int = 3, tokens: int = 96) -> bool:
    outcome = await run_chaos(SMALL_MODEL, varied_asks(streams, tokens), faults, workers)
    print("| fault | times | streams moved | median pause, s | longest, s |", "|---|--:|--:|--:|--:|", sep="\n")
    for kind in FAULTS:
        if pauses := outcome.pauses(kind):
            times = sum(fault.kind == kind for fault in outcome.faults)
            print(f"| {kind} | {times} | {len(pauses)} | {statistics.median(pauses):.2f} | {max(pauses):.2f} |")
    missed = sum(not fault.pauses for fault in outcome.faults)
    print(f"\n{streams} streams: {len(outcome.errors)} failed, {len(outcome.different)} differ.", *set(outcome.errors))
    print(f"{missed} of {faults} faults moved no stream.")
    return not (outcome.errors or outcome.different or missed) and statistics.median(outcome.pauses(KILL)) < 1
