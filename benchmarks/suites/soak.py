"""Runs mixed traffic with cancellations, adapter churn and worker kills, and exits with 1 if anything leaks or fails.

The router and one worker live through the whole run. The other worker is killed in each round. After a round the
traffic stops, every block must come back, and the two long-lived processes are measured.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvloop
from safetensors.numpy import save_file

from benchmarks.harness.processes import SMALL_MODEL, Node, until
from benchmarks.harness.streams import Ask, Stream, varied_asks
from tokenloom.client import AsyncClient, GenerateOptions
from tokenloom.errors import DeadlineExceededError, InvalidArgumentError, NotFoundError, TokenloomError

# Tight enough that requests are preempted and swapped, and adapters evicted from both of their caches.
_WORKER_FLAGS = (
    *("--device=cpu", "--threads=1", "--served-model-name=soak", "--max-model-len=512", "--max-batch-size=16"),
    *("--kv-cache-memory=1MiB", "--swap-space=1MiB", "--max-loaded-adapters=3", "--adapter-host-memory=1MiB"),
)
_LASTING = ("", "", "first", "second")  # adapters that never change; "" is the base
_CHURNING = 6  # adapters at a time that do
_HELD = ("kv_cache_usage_ratio", "requests_running", "requests_waiting", "adapters_running", "adapters_waiting")
_STRESSES = ("preemptions", "swapped_in_tokens", "adapter_evictions")


class Use(NamedTuple):
    megabytes: float
    descriptors: float
    threads: float

    @staticmethod
    def of(node: Node) -> "Use":
        return Use(node.process.memory_info().rss / 1e6, node.process.num_fds(), node.process.num_threads())


_ALLOWED_GROWTH = Use(10, 2, 4)  # over the second half of the run; the first fills caches and pools of threads


class Adapters:
    def __init__(self, folder: Path) -> None:
        self.churning: list[str] = []
        self._folder, self._numbers = folder, itertools.count()
        self._model = json.loads(Path(SMALL_MODEL[0], "config.json").read_text())
        for name in filter(None, _LASTING):
            self._write(name)
        self.change()

    def change(self) -> None:
        """The oldest goes, one gets new weights, and one arrives under a name that was never used."""
        if len(self.churning) == _CHURNING:
            shutil.rmtree(self._folder / self.churning.pop(0))
            self._write(self.churning[2])
        self.churning.append(f"passing-{next(self._numbers)}")
        self._write(self.churning[-1])

    def _write(self, name: str) -> None:
        draw, width = np.random.default_rng(next(self._numbers)), self._model["hidden_size"]
        rank, folder = int(draw.integers(1, 17)), self._folder / name
        tensors = {
            f"base_model.model.model.layers.{layer}.self_attn.q_proj.{kind}.weight": draw.normal(0, 0.1, shape)
            for layer in range(self._model["num_hidden_layers"])
            for kind, shape in (("lora_A", (rank, width)), ("lora_B", (width, rank)))
        }
        (arriving := self._folder / ".arriving").mkdir()
        save_file(tensors, arriving / "adapter_model.safetensors")
        (arriving / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 16}))
        shutil.rmtree(folder, ignore_errors=True)
        arriving.rename(folder)


class Traffic:
    def __init__(self, router: Node, client: AsyncClient, adapters: Adapters) -> None:
        self.counts: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._router, self._client, self._adapters = router, client, adapters
        self._draw, self._asks = random.Random(0), varied_asks(60, 64)
        self._answers: dict[tuple[str, str], Stream] = {}

    async def run(self, end: float) -> None:
        ways = [self._repeated] * 4 + [self._churning] * 2 + [self._cancelled, self._late, self._bad, self._over_http]
        ways.append(self._constrained)
        while time.monotonic() < end:
            way = self._draw.choice(ways)
            self.counts[way.__name__.strip("_").replace("_", " ")] += 1
            try:
                await way(self._draw.choice(self._asks))
            except (TokenloomError, OSError) as error:
                self.faults[f"{way.__name__}: {error!r}"] += 1

    async def _repeated(self, ask: Ask) -> None:
        """It must get the answer that it got the first time."""
        adapter, stream = self._draw.choice(_LASTING), Stream()
        await stream.read(self._client, Ask(ask.prompt, ask.options | GenerateOptions(adapter=adapter)))
        if stream.error or stream != self._answers.setdefault((repr(ask), adapter), stream):
            self.faults[stream.error or "an answer changed"] += 1

    async def _churning(self, ask: Ask) -> None:
        options = ask.options | GenerateOptions(adapter=self._draw.choice(self._adapters.churning))
        try:
            await self._client.generate(ask.prompt, timeout=300, **options)
        except TokenloomError as error:
            if "adapter" not in str(error):  # it may go or change at any moment
                raise

    async def _constrained(self, ask: Ask) -> None:
        """There are more grammars than a worker keeps."""
        regex = f"([a-f]{{2}}-){{4}}{self._draw.randrange(200)}"
        answer = await self._client.generate(ask.prompt, timeout=300, regex=regex, max_tokens=32)
        if not re.fullmatch(regex, answer.choices[0].text):
            self.faults["an answer broke its grammar"] += 1

    async def _cancelled(self, ask: Ask) -> None:
        """On a connection of its own, with blocks that nobody will ask for again."""
        options = ask.options | GenerateOptions(cache_salt=str(self._draw.random()))
        async with AsyncClient(self._router.address) as client:
            stream = client.stream(ask.prompt, timeout=300, **options)
            for _ in range(self._draw.randint(1, 4)):
                await anext(stream, None)
            await stream.aclose()

    async def _late(self, ask: Ask) -> None:
        with contextlib.suppress(DeadlineExceededError):
            await self._client.generate(ask.prompt, timeout=self._draw.uniform(0.001, 0.2), **ask.options)

    async def _bad(self, ask: Ask) -> None:
        mistakes = [GenerateOptions(top_p=2), GenerateOptions(adapter=f"made-up-{self._draw.random()}")]
        with contextlib.suppress(InvalidArgumentError, NotFoundError):
            await self._client.generate(ask.prompt, timeout=300, **self._draw.choice(mistakes))
            self.faults["a bad request was served"] += 1

    async def _over_http(self, ask: Ask) -> None:
        """Half of them hang up in mid-stream."""
        body = json.dumps({"model": "soak", "prompt": ask.prompt, "max_tokens": 32, "stream": True})
        head = f"Host: soak\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        reader, writer = await asyncio.open_connection("127.0.0.1", self._router.http_port)
        with contextlib.closing(writer):
            writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            async with asyncio.timeout(300):
                if b" 200 " not in (status := await reader.readline()):
                    self.faults[f"HTTP: {status!r}"] += 1
                elif self._draw.random() < 0.5 and b"[DONE]" not in await reader.read():
                    self.faults["an HTTP stream was cut short"] += 1


async def _round(traffic: Traffic, adapters: Adapters, victim: Node, seconds: float, clients: int) -> None:
    end = time.monotonic() + seconds

    async def churn() -> None:
        while time.monotonic() < end:
            adapters.change()
            await asyncio.sleep(0.5)

    async def kill() -> None:
        await asyncio.sleep(seconds / 3)
        victim.process.kill()
        await victim.exited()
        victim.start()

    await asyncio.gather(churn(), kill(), *(traffic.run(end) for _ in range(clients)))


async def _settle(router: Node, workers: Sequence[Node]) -> None:
    gauges = [(worker, f"tokenloom_worker_{name}") for worker in workers for name in _HELD]
    gauges += [(router, f"tokenloom_router_requests_{state}") for state in ("queued", "running")]

    async def idle() -> bool:
        return not any([await node.metric(name) for node, name in gauges])

    await asyncio.gather(*(worker.ready() for worker in workers), router.ready(len(workers)))
    await until(idle, "every request to leave and every block to come back", 30)
    await asyncio.sleep(0.5)  # for the last scrape's connection to close


def growth(role: str, uses: Sequence[Use]) -> Iterator[str]:
    """The least of the last two rounds beside the most of the first half, so that no passing peak counts."""
    for index, (name, allowed) in enumerate(_ALLOWED_GROWTH._asdict().items()):
        values = [use[index] for use in uses]
        if (grown := min(values[-2:]) - max(values[: len(values) // 2])) > allowed:
            yield f"the {role} grew by {grown:.0f} {name}"


async def soak(minutes: float, rounds: int, clients: int) -> list[str]:
    """Returns what went wrong."""
    async with contextlib.AsyncExitStack() as held:
        folder = held.enter_context(tempfile.TemporaryDirectory())
        adapters, line = Adapters(Path(folder)), ("worker", *SMALL_MODEL, *_WORKER_FLAGS, f"--adapter-dir={folder}")
        survivor, victim = workers = [held.enter_context(Node(*line)) for _ in range(2)]
        router = held.enter_context(Node("router", "--worker", survivor.address, victim.address))
        await _settle(router, workers)
        traffic = Traffic(router, await held.enter_async_context(AsyncClient(router.address)), adapters)
        lasting, uses = {"router": router, "worker": survivor}, []
        columns = ["round", "requests", *(f"{role} {name}" for role in lasting for name in Use._fields)]
        print("|", " | ".join(columns), "|\n|" + "--:|" * len(columns))
        for number in range(1, rounds + 1):
            await _round(traffic, adapters, victim, 60 * minutes / rounds, clients)
            await _settle(router, workers)
            uses.append({role: Use.of(node) for role, node in lasting.items()})
            row = [number, traffic.counts.total(), *itertools.chain(*uses[-1].values())]
            print("|", " | ".join(f"{value:.0f}" for value in row), "|", flush=True)

        stresses = {name: await survivor.metric(f"tokenloom_worker_{name}_total") for name in _STRESSES}
        stresses["failovers"] = await router.metric("tokenloom_router_failovers_total")
        print("\nRequests:", ", ".join(f"{count} {way}" for way, count in traffic.counts.most_common()))
        print("Caused:", ", ".join(f"{count:.0f} {name}" for name, count in stresses.items()))
        return [
            *(f"{count} times: {fault}" for fault, count in traffic.faults.items()),
            *(problem for role in lasting for problem in growth(role, [use[role] for use in uses])),
            *(f"the run caused no {name}" for name, count in stresses.items() if not count),
            *(node.log[node.log.index("Traceback") :][:2000] for node in (router, *workers) if "Traceback" in node.log),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="of traffic; default: %(default)s")
    parser.add_argument("--rounds", type=int, default=30, help="4 or more; default: %(default)s")
    parser.add_argument("--clients", type=int, default=24, help="default: %(default)s")
    given = parser.parse_args()
    if given.rounds < 4:
        parser.error("--rounds must be 4 or more, to show a trend")
    if problems := uvloop.run(soak(given.minutes, given.rounds, given.clients)):
        sys.exit("\n".join(problems))
    print("Nothing failed or leaked.")
