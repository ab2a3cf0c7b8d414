"""Cache-aware routing beside round robin, on the shared-prefix workload."""

import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.fleet.processes import Node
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


async def _run(client: AsyncClient, prompts: Sequence[Sequence[int]]) -> _Run:
    queue, waits, cached, start = iter(prompts), [], [], time.perf_counter()

    async def work_through() -> None:
        for prompt in queue:
            asked = time.perf_counter()
            stream = client.stream(prompt_token_ids=prompt, max_tokens=_OUTPUT, temperature=0, ignore_eos=True)
            first = await anext(stream)
            waits.append(time.perf_counter() - asked)
            usage = [first, *[response async for response in stream]][-1].usage
            if usage.completion_tokens != _OUTPUT:
                raise SystemExit(f"a stream had {usage.completion_tokens} tokens, not {_OUTPUT}")
            cached.append(usage.cached_tokens)

    await asyncio.gather(*(work_through() for _ in range(_IN_FLIGHT)))
    return _Run(sum(cached) / sum(map(len, prompts)), statistics.mean(waits), time.perf_counter() - start)


def _spread(values: Sequence[float], form: str) -> str:
    middle = f"{statistics.median(values):{form}}"
    return f"{middle} ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else middle


async def report(model: str = DEFAULT_MODEL, load_format: str = "auto", workers: int = 4, repeats: int = 3) -> bool:
    runs: dict[str, list[_Run]] = {policy: [] for policy in _POLICIES}
    async with contextlib.AsyncExitStack() as held:
        flags = (model, f"--load-format={load_format}", "--device=cpu", f"--colocated={workers}")
        nodes = [held.enter_context(Node("worker", *flags)) for _ in range(workers)]
        await asyncio.gather(*(node.ready() for node in nodes))
        clients = {}
        for policy in _POLICIES:
            addresses = (node.address for node in nodes)
            router = held.enter_context(Node("router", f"--routing={policy}", "--worker", *addresses))
            await router.ready(workers=workers)
            clients[policy] = await held.enter_async_context(AsyncClient(router.address))
        vocab_size = (await clients[_OURS].list_models())[0].vocab_size
        await _run(clients[_BASELINE], random_prompts(workers, _OWN, vocab_size))  # warms each worker up
        for _ in range(repeats):
            for policy, client in clients.items():
                runs[policy].append(await _run(client, _workload(vocab_size)))

    print("| routing | hit rate | mean first token, ms | whole run, s |", "|---|--:|--:|--:|", sep="\n")
    for policy, each in runs.items():
        hits, waits = [run.hit_rate for run in each], [run.first_token * 1000 for run in each]
        cells = (_spread(hits, ".1%"), _spread(waits, ",.0f"), _spread([run.seconds for run in each], ".1f"))
        print(f"| {policy} | {' | '.join(cells)} |")
    ours, theirs = (statistics.median(run.first_token for run in runs[policy]) for policy in _POLICIES)
    print(f"\nThe first token takes {ours / theirs:.2f} of round robin's time.")
    return statistics.median(run.hit_rate for run in runs[_OURS]) >= 0.75 and ours <= theirs / 2
