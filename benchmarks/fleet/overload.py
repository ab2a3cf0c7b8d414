"""Offers a worker ten times what it can do, and watches the refusals, the work done and the memory."""

import asyncio
import contextlib
import gc
import os
import random
import statistics
import time
from dataclasses import dataclass, field

from benchmarks.harness import workloads
from benchmarks.harness.load import drive
from benchmarks.harness.processes import SMALL_MODEL, Node, split_cores
from tokenloom.client import AsyncClient
from tokenloom.errors import ResourceExhaustedError
from tokenloom.load import random_prompts

_PROMPT = 128
_PERIODS = 6
_AT_ONCE = 0.05  # seconds, for 99 in 100 refusals
_FLAT = 1.03  # from the end of the second period, when the queue has been full, to the end


@dataclass
class _Period:
    served: int = 0
    refusals: list[float] = field(default_factory=list)  # how long each took, from when it was due to be sent


async def report(times: int = 10, seconds: int = 60, output_tokens: int = 128) -> bool:
    worker_core, others = split_cores()
    os.sched_setaffinity(0, others)
    async with contextlib.AsyncExitStack() as held:
        # A cache becomes resident as it is used. This one is full before the overload, so it hides no growth.
        worker = held.enter_context(
            Node("worker", *SMALL_MODEL, "--device=cpu", "--kv-cache-memory=32MiB", cores=worker_core)
        )
        router = held.enter_context(Node("router", "--worker", worker.address, cores=others))
        await asyncio.gather(worker.ready(), router.ready())
        client = await held.enter_async_context(AsyncClient(router.address))
        vocab_size = (await client.list_models())[0].vocab_size
        traffic = workloads.Shape(256, 128, _PROMPT, output_tokens).traffic(workloads.PromptSource(vocab_size))
        capacity = len(traffic.prompts) / workloads.seconds(await drive(router.address, traffic))
        print(f"Capacity: {capacity:.1f} requests/s. Offered: {times * capacity:.0f}.\n")
        gc.disable()  # a collection here would be timed as slow refusals
        periods = [_Period()]

        async def ask(due: float) -> None:
            [prompt] = random_prompts(1, _PROMPT, vocab_size)
            try:
                await client.generate(prompt_token_ids=prompt, max_tokens=output_tokens, temperature=0, ignore_eos=True)
                periods[-1].served += 1
            except ResourceExhaustedError:
                periods[-1].refusals.append(time.monotonic() - due)

        print("| until, s | served/s | refused/s | refusal p50, ms | p99, ms | router CPU, % | router MB | worker MB |")
        print("|--:" * 8 + "|")
        memory, slowest, start, length = [], 0.0, time.monotonic(), seconds / _PERIODS
        async with asyncio.TaskGroup() as group:  # any other error ends the run
            due, asking = start, set()
            while len(periods) <= _PERIODS:
                cpu = router.cpu_seconds
                while (due := due + random.expovariate(times * capacity)) < start + len(periods) * length:
                    await asyncio.sleep(due - time.monotonic())
                    asking.add(task := group.create_task(ask(min(due, time.monotonic()))))
                    task.add_done_callback(asking.discard)
                period = periods[-1]
                memory.append([node.process.memory_info().rss / 1e6 for node in (router, worker)])
                waits = statistics.quantiles(period.refusals, n=100) if len(period.refusals) > 1 else [0.0] * 99
                slowest = max(slowest, waits[98])
                rates = (len(periods) * length, period.served / length, len(period.refusals) / length)
                cells = (
                    *rates,
                    waits[49] * 1000,
                    waits[98] * 1000,
                    (router.cpu_seconds - cpu) / length * 100,
                    *memory[-1],
                )
                print(f"| {' | '.join(f'{cell:.1f}' for cell in cells)} |", flush=True)
                periods.append(_Period())
            for task in asking:
                task.cancel()
    flat = all(late <= early * _FLAT for early, late in zip(memory[1], memory[-1], strict=True))
    return bool(periods[-2].refusals) and slowest < _AT_ONCE and flat
