"""The tokens a second that one router core relays from stand-in workers to many streams."""

import asyncio
import contextlib
import math
import os
import statistics
import time
from dataclasses import dataclass, field
from functools import partial

from benchmarks.fleet.light_client import LightClient
from benchmarks.fleet.stand_in import VOCAB_SIZE, stand_ins, token_age
from benchmarks.harness.interface import Traffic
from benchmarks.harness.load import drive
from benchmarks.harness.processes import Node, split_cores, until
from tokenloom.load import random_prompts
from tokenloom.v1.inference_pb2 import GenerateRequest, GenerateResponse

_TARGET = 20_000
_WORKERS = 8
_STREAMS_A_CONNECTION = 125
_COLUMNS = (
    *("offered tokens/s", "relayed", "tokens a message", "delay p50, ms", "delay p99, ms"),
    *("new first token, ms", "router CPU", "router MB", "all begun, s"),
)


@dataclass
class _Tally:
    begun: set[int] = field(default_factory=set)
    tokens: int = 0
    ages: list[float] = field(default_factory=list)  # of each message's oldest token

    def count(self, stream: int, first_of_prompt: int, response: GenerateResponse) -> None:
        tokens = response.choices[0].token_ids
        self.begun.add(stream)
        self.tokens += len(tokens)
        self.ages.append(token_age(tokens[0], first_of_prompt))


async def _row(offered: int, streams: int, seconds: float, router_core: set[int], others: set[int]) -> float:
    async with contextlib.AsyncExitStack() as held:
        workers = await held.enter_async_context(stand_ins(_WORKERS, streams / offered, others))
        router = held.enter_context(Node("router", "--worker", *workers, cores=router_core))
        await router.ready(workers=_WORKERS)
        tally, clients = _Tally(), []
        for _ in range(math.ceil(streams / _STREAMS_A_CONNECTION)):
            transport, client = await asyncio.get_running_loop().create_connection(
                LightClient, "127.0.0.1", router.port
            )
            held.callback(transport.abort)
            clients.append(client)

        def check_alive() -> None:
            if ended := sum(client.ended for client in clients):
                raise SystemExit(f"at {offered:,} tokens/s, {ended} streams ended early; {len(tally.begun)} had begun")

        async def begun() -> bool:
            check_alive()
            return len(tally.begun) == streams

        asked = time.monotonic()
        for index, prompt in enumerate(random_prompts(streams, 128, VOCAB_SIZE)):
            request = GenerateRequest(prompt_token_ids=prompt, max_tokens=60_000, ignore_eos=True)
            clients[index % len(clients)].stream(request, partial(tally.count, index, prompt[0]))
        await until(begun, "the streams to begin")
        opening = time.monotonic() - asked
        await asyncio.sleep(2)

        tally.tokens, tally.ages = 0, []
        start, cpu = time.monotonic(), router.cpu_seconds
        await asyncio.sleep(seconds)
        elapsed, tokens, messages = time.monotonic() - start, tally.tokens, len(tally.ages)
        busy, ages = (router.cpu_seconds - cpu) / elapsed, statistics.quantiles(tally.ages, n=100)
        newcomers = await drive(router.address, Traffic(random_prompts(9, 128, VOCAB_SIZE), [1] * 9, 1))
        first_token = statistics.median(answer.tokens[0] - answer.sent for answer in newcomers)
        check_alive()
        cells = (
            *(f"{offered:,}", f"{tokens / elapsed:,.0f}", f"{tokens / messages:.2f}"),
            *(f"{delay * 1000:.0f}" for delay in (ages[49], ages[98], first_token)),
            *(f"{busy:.0%}", f"{router.process.memory_info().rss / 1e6:.0f}", f"{opening:.1f}"),
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    return tokens / elapsed


async def report(streams: int = 1000, seconds: int = 10) -> bool:
    router_core, others = split_cores()
    os.sched_setaffinity(0, others)
    print(f"| {' | '.join(_COLUMNS)} |", "|--:" * len(_COLUMNS) + "|", sep="\n")
    offers = (_TARGET // 2, _TARGET, 2 * _TARGET)
    return max([await _row(offered, streams, seconds, router_core, others) for offered in offers]) >= _TARGET
