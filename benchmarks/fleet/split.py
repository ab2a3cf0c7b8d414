"""A prefill and a decode worker beside two plain ones, as long prompts arrive among running streams."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.harness.interface import Answer
from benchmarks.harness.load import ask
from benchmarks.harness.processes import Node, split_cores, until
from tokenloom.client import AsyncClient
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom.load import random_prompts

_LAYOUTS = {"prefill and decode": ("prefill", "decode"), "two plain workers": ("both", "both")}
_SHORT, _ANSWER = 32, 16  # tokens in a stream's prompt, and in the answer to a long one
_QUIET_SECONDS = 2.0


@dataclass(frozen=True)
class _Run:
    quiet: Sequence[float]  # gaps between a stream's tokens, with no long prompt about
    disturbed: Sequence[float]
    first_tokens: Sequence[float]  # of the long prompts
    tokens_per_second: float  # generated, while they arrive
    received: float

    @property
    def stretch(self) -> float:
        return _p99(self.disturbed) / statistics.median(self.quiet)


def _p99(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=100)[-1]


def _gaps(answers: Sequence[Answer], start: float, end: float) -> list[float]:
    return [b - a for answer in answers for a, b in pairwise(answer.tokens) if start <= a and b <= end]


async def _load(client: AsyncClient, streams: int, prompts: int, length: int, every: float) -> list[list[Answer]]:
    """The streams, each begun anew when it ends so that their contexts stay short, and the long prompts."""
    vocab_size, flowing = (await client.list_models())[0].vocab_size, dict[int, Answer]()

    async def flow(number: int) -> None:
        while True:
            [prompt] = random_prompts(1, _SHORT, vocab_size)
            await ask(client, prompt, 192 + 16 * number, progress=lambda answer: flowing.update({id(answer): answer}))

    async def arrive(number: int, prompt: Sequence[int]) -> Answer:
        await asyncio.sleep(_QUIET_SECONDS + number * every)
        return await ask(client, prompt, _ANSWER)

    async def all_flow() -> bool:
        return len(flowing) >= streams

    async with asyncio.TaskGroup() as tasks:
        flows = [tasks.create_task(flow(number)) for number in range(streams)]
        await until(all_flow, "the streams to begin")
        long = await asyncio.gather(*map(arrive, range(prompts), random_prompts(prompts, length, vocab_size)))
        for each in flows:
            each.cancel()
    return [list(flowing.values()), long]


async def _run(roles: Sequence[str], model: str, streams: int, prompts: int, length: int, every: float) -> _Run:
    async with contextlib.AsyncExitStack() as held:
        flags = (model, "--device=cpu", "--stream-interval=0", "--speculate=off")
        workers = [
            held.enter_context(Node("worker", *flags, f"--role={role}", cores=cores))
            for role, cores in zip(roles, split_cores(), strict=True)
        ]
        router = held.enter_context(Node("router", "--worker", *(each.address for each in workers)))
        await router.ready(workers=2)
        client = await held.enter_async_context(AsyncClient(router.address))
        flowing, long = await _load(client, streams, prompts, length, every)
        start, end = long[0].sent, time.perf_counter()
        generated = sum(start <= at <= end for answer in (*flowing, *long) for at in answer.tokens)
        return _Run(
            _gaps(flowing, start - _QUIET_SECONDS, start),
            _gaps(flowing, start, end),
            [answer.tokens[0] - answer.sent for answer in long],
            generated / (end - start),
            await workers[1].metric("tokenloom_worker_kv_received_tokens_total"),
        )


async def report(
    model: str = DEFAULT_MODEL, streams: int = 8, prompts: int = 6, length: int = 1024, every: float = 5.0
) -> bool:
    print(
        "| workers | undisturbed p50, ms | p50, ms | p99, ms | p99 over undisturbed p50 | tokens/s | first token, s |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    runs = []
    for name, roles in _LAYOUTS.items():
        runs.append(run := await _run(roles, model, streams, prompts, length, every))
        gaps = (statistics.median(run.quiet), statistics.median(run.disturbed), _p99(run.disturbed))
        cells = [*(f"{gap * 1000:.0f}" for gap in gaps), f"{run.stretch:.2f}", f"{run.tokens_per_second:.0f}"]
        print(f"| {name} | {' | '.join(cells)} | {statistics.median(run.first_tokens):.1f} |")
    print(f"\n{runs[0].received:.0f} of the {prompts * length} tokens of long prompts moved.")
    return runs[0].stretch < 1.5
