"""Cache-aware routing beside round robin, on the shared-prefix workload."""

import asyncio
import contextlib
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.harness.interface import Traffic
from benchmarks.harness.load import drive
from benchmarks.harness.processes import Node
from benchmarks.harness.workloads import seconds
from tokenloom.client import AsyncClient
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom.load import random_prompts

_OURS, _BASELINE = _POLICIES = ("cache-aware", "round-robin")
_REQUESTS, _PREFIXES, _IN_FLIGHT = 128, 16, 4
_SHARED, _OWN, _OUTPUT = 1024, 32, 32


@dataclass(frozen=True)
class _Run:
    hit_rate: float  # of prompt tokens
    first_token: float  # the mean
    seconds: float


def _workload(vocab_size: int) -> list[list[int]]:
    prefixes, tails = random_prompts(_PREFIXES, _SHARED, vocab_size), random_prompts(_REQUESTS, _OWN, vocab_size)
    prompts = [prefixes[index % _PREFIXES] + tail for index, tail in enumerate(tails)]
    random.shuffle(prompts)
    return prompts


async def _run(address: str, prompts: Sequence[Sequence[int]]) -> _Run:
    answers = await drive(address, Traffic(prompts, [_OUTPUT] * len(prompts), _IN_FLIGHT))
    hit_rate = sum(answer.cached or 0 for answer in answers) / sum(map(len, prompts))
    return _Run(hit_rate, statistics.mean(answer.tokens[0] - answer.sent for answer in answers), seconds(answers))


def _spread(values: Sequence[float], form: str) -> str:
    middle = f"{statistics.median(values):{form}}"
    return f"{middle} ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else middle


async def report(model: str = DEFAULT_MODEL, load_format: str = "auto", workers: int = 4, repeats: int = 3) -> bool:
    runs: dict[str, list[_Run]] = {policy: [] for policy in _POLICIES}
    async with contextlib.AsyncExitStack() as held:
        flags = (model, f"--load-format={load_format}", "--device=cpu", f"--colocated={workers}")
        nodes = [held.enter_context(Node("worker", *flags)) for _ in range(workers)]
        await asyncio.gather(*(node.ready() for node in nodes))
        routers = {}
        for policy in _POLICIES:
            addresses = (node.address for node in nodes)
            router = held.enter_context(Node("router", f"--routing={policy}", "--worker", *addresses))
            await router.ready(workers=workers)
            routers[policy] = router.address
        async with AsyncClient(routers[_OURS]) as client:
            vocab_size = (await client.list_models())[0].vocab_size
        await _run(routers[_BASELINE], random_prompts(workers, _OWN, vocab_size))  # warms each worker up
        for _ in range(repeats):
            for policy, address in routers.items():
                runs[policy].append(await _run(address, _workload(vocab_size)))

    print("| routing | hit rate | mean first token, ms | whole run, s |", "|---|--:|--:|--:|", sep="\n")
    for policy, each in runs.items():
        hits, waits = [run.hit_rate for run in each], [run.first_token * 1000 for run in each]
        cells = (_spread(hits, ".1%"), _spread(waits, ",.0f"), _spread([run.seconds for run in each], ".1f"))
        print(f"| {policy} | {' | '.join(cells)} |")
    ours, theirs = (statistics.median(run.first_token for run in runs[policy]) for policy in _POLICIES)
    print(f"\nThe first token takes {ours / theirs:.2f} of round robin's time.")
    return statistics.median(run.hit_rate for run in runs[_OURS]) >= 0.75 and ours <= theirs / 2
