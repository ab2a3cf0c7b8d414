"""The tokens a second that one router core relays from stand-in workers to many streams."""

import asyncio
import contextlib
import math
import os
import statistics
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from benchmarks.fleet.light_client import LightClient
from benchmarks.fleet.light_events import LightEvents
from benchmarks.fleet.stand_in import VOCAB_SIZE, stand_ins, token_age
from benchmarks.harness.interface import Traffic
from benchmarks.harness.load import drive
from benchmarks.harness.processes import Node, split_cores, until
from tokenloom.load import random_prompts
from tokenloom.v1.inference_pb2 import GenerateRequest, GenerateResponse

T = TypeVar("T")

_TARGET_RATE, _TARGET_DELAY = 10_000, 0.02  # tokens a second, and the median in seconds
_PATIENCE = 20  # seconds. Stand-ins never wait, so a router that is short of CPU time falls ever further behind.
_WORKERS = 8
_STREAMS_A_CONNECTION = 125
_COLUMNS = (
    *("protocol", "offered tokens/s", "relayed", "tokens a message", "messages a core-second"),
    *("delay p50, ms", "delay p99, ms", "new first token, ms", "router CPU", "router MB", "all begun, s"),
)


@dataclass
class _Tally:
    begun: set[int] = field(default_factory=set)
    tokens: int = 0
    ages: list[float] = field(default_factory=list)  # of each message's oldest token

    def count(self, stream: int, first_of_prompt: int, tokens: Sequence[int]) -> None:
        self.begun.add(stream)
        self.tokens += len(tokens)
        self.ages.append(token_age(tokens[0], first_of_prompt))


async def _grpc_streams(
    router: Node, prompts: Sequence[Sequence[int]], tally: _Tally, held: contextlib.AsyncExitStack
) -> Sequence[LightClient | LightEvents]:
    def count(stream: int, response: GenerateResponse) -> None:
        tally.count(stream, prompts[stream][0], response.choices[0].token_ids)

    clients = []
    for _ in range(math.ceil(len(prompts) / _STREAMS_A_CONNECTION)):
        transport, client = await asyncio.get_running_loop().create_connection(LightClient, "127.0.0.1", router.port)
        held.callback(transport.abort)
        clients.append(client)
    for index, prompt in enumerate(prompts):
        request = GenerateRequest(prompt_token_ids=prompt, max_tokens=60_000, ignore_eos=True)
        clients[index % len(clients)].stream(request, partial(count, index))
    return clients


async def _event_streams(
    router: Node, prompts: Sequence[Sequence[int]], tally: _Tally, held: contextlib.AsyncExitStack
) -> Sequence[LightClient | LightEvents]:
    clients = []
    for index, prompt in enumerate(prompts):
        reader = partial(LightEvents, prompt, partial(tally.count, index, prompt[0]))
        transport, client = await asyncio.get_running_loop().create_connection(reader, "127.0.0.1", router.http_port)
        held.callback(transport.abort)
        clients.append(client)
    return clients


async def _in_time(work: Awaitable[T], offered: int) -> T:
    try:
        return await asyncio.wait_for(work, _PATIENCE)
    except TimeoutError:
        raise SystemExit(f"the router cannot keep up with {offered:,} tokens/s; is the machine busy?") from None


async def _row(
    protocol: str, offered: int, streams: int, seconds: float, router_core: set[int], others: set[int]
) -> float:
    """Prints it, and returns the median delay."""
    async with contextlib.AsyncExitStack() as held:
        workers = await held.enter_async_context(stand_ins(_WORKERS, streams / offered, others))
        router = held.enter_context(Node("router", "--worker", *workers, cores=router_core))
        await router.ready(workers=_WORKERS)
        tally, asked = _Tally(), time.monotonic()
        prompts = random_prompts(streams, 128, VOCAB_SIZE)
        clients = await (_grpc_streams if protocol == "gRPC" else _event_streams)(router, prompts, tally, held)

        def check_alive() -> None:
            if ended := sum(client.ended for client in clients):
                raise SystemExit(f"at {offered:,} tokens/s, {ended} streams ended early; {len(tally.begun)} had begun")

        async def begun() -> bool:
            check_alive()
            return len(tally.begun) == streams

        await _in_time(until(begun, "the streams to begin"), offered)
        opening = time.monotonic() - asked
        await asyncio.sleep(2)

        tally.tokens, tally.ages = 0, []
        start, cpu = time.monotonic(), router.cpu_seconds
        await asyncio.sleep(seconds)
        elapsed, tokens, messages = time.monotonic() - start, tally.tokens, len(tally.ages)
        busy, ages = (router.cpu_seconds - cpu) / elapsed, statistics.quantiles(tally.ages, n=100)
        asking = drive(router.address, Traffic(random_prompts(9, 128, VOCAB_SIZE), [1] * 9, 1))
        newcomers = await _in_time(asking, offered)
        first_token = statistics.median(answer.tokens[0] - answer.sent for answer in newcomers)
        check_alive()
        cells = (
            *(protocol, f"{offered:,}", f"{tokens / elapsed:,.0f}", f"{tokens / messages:.2f}"),
            f"{messages / elapsed / busy:,.0f}",
            *(f"{delay * 1000:.0f}" for delay in (ages[49], ages[98], first_token)),
            *(f"{busy:.0%}", f"{router.process.memory_info().rss / 1e6:.0f}", f"{opening:.1f}"),
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    return ages[49]


async def report(streams: int = 500, seconds: int = 10, offered: str = "10000,20000,40000") -> bool:
    router_core, others = split_cores()
    os.sched_setaffinity(0, others)
    print(f"| {' | '.join(_COLUMNS)} |", "|---" + "|--:" * (len(_COLUMNS) - 1) + "|", sep="\n")
    delays = {
        (protocol, rate): await _row(protocol, rate, streams, seconds, router_core, others)
        for protocol in ("gRPC", "events")
        for rate in map(int, offered.split(","))
    }
    return all(delay < _TARGET_DELAY for (_, rate), delay in delays.items() if rate <= _TARGET_RATE)
