"""The rows that are no comparison between engines: stalls, start-up, time outside the kernels, and quality."""

import asyncio
import functools
import itertools
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import uvloop

from benchmarks.engines import hosted, ours
from benchmarks.engines.in_process import InProcess
from benchmarks.engines.llama_cpp_build import KINDS, LlamaCpp
from benchmarks.harness.comparison import EnginePool
from benchmarks.harness.interface import OURS, Answer, Demands, Subject, Traffic
from benchmarks.harness.load import ask
from benchmarks.harness.processes import Node
from benchmarks.harness.results import Entry
from benchmarks.harness.workloads import WORKLOADS, Figures, PromptSource, Shape, gaps
from benchmarks.suites.quality import Scorer
from tokenloom.cli.bench import percentile
from tokenloom.client import AsyncClient, Client
from tokenloom.config.engine import EngineOptions
from tokenloom.errors import TokenloomError
from tokenloom.protocol.tokens import Sampling, TokenRequest

_STREAMS, _ARRIVING, _ARRIVALS = Shape(4, 4, 32, 256), Shape(3, 1, 1500, 1), (1 / 8, 3 / 8, 5 / 8)
_WITH_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}  # it is one of the caches
_TURNS = 4  # for each repeat of the overhead row, since it is a small difference of two times
_PLAIN_SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
output = model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=1)
print(repr(tokenizer.decode(output[0, -1:])), flush=True)
"""


@dataclass(frozen=True)
class Context:
    subject: Subject
    source: PromptSource
    engines: EnginePool
    peers: tuple[str, ...]
    repeats: int
    scale: float


def stalls(context: Context) -> dict[str, Entry]:
    """Four streams decode while three long prompts arrive."""
    setup = ours.setup(context.subject)
    served, entry = context.engines.get(setup), Entry(settings=setup.settings)
    assert isinstance(served, ours.Served)
    for _ in range(context.repeats):
        streams, arriving = (shape.scaled(context.scale).traffic(context.source) for shape in (_STREAMS, _ARRIVING))
        entry.add(uvloop.run(_disturb(served.server.address, streams, arriving)))
    return {OURS: entry}


async def _disturb(address: str, streams: Traffic, arriving: Traffic) -> Figures:
    length, arrivals = streams.lengths[0], list[asyncio.Task[Answer]]()

    def progress(answer: Answer) -> None:
        if len(arrivals) < len(_ARRIVALS) and len(answer.tokens) >= max(3, _ARRIVALS[len(arrivals)] * length):
            arrivals.append(asyncio.create_task(ask(client, arriving.prompts[len(arrivals)], 1)))

    async with AsyncClient(address) as client:
        answers = await asyncio.gather(*(ask(client, prompt, length, progress=progress) for prompt in streams.prompts))
        long = await asyncio.gather(*arrivals)
    before, during = gaps(answers, until=long[0].sent), gaps(answers, since=long[0].sent)
    return {
        "undisturbed p50": percentile(before, 0.5),
        "p50": percentile(during, 0.5),
        "p99": percentile(during, 0.99),
        "long first token": statistics.median(answer.tokens[0] - answer.sent for answer in long),
    }


def start(context: Context) -> dict[str, Entry]:
    """From the command to its first token. The first run of each warms the caches."""
    subject = context.subject
    starts: dict[str, Callable[[], float]] = {OURS: functools.partial(_serve_seconds, subject.name, subject.flags)}
    if "transformers" in context.peers:
        starts["transformers"] = functools.partial(_script_seconds, subject.name)
    entries = {engine: Entry() for engine in starts}
    for repeat, engine in itertools.product(range(1 + context.repeats), starts):
        seconds = starts[engine]()
        if repeat:
            entries[engine].add({"seconds": seconds})
    return entries


def _serve_seconds(model: str, flags: list[str]) -> float:
    began = time.perf_counter()
    with Node("serve", model, *flags, variables=_WITH_BYTECODE) as server, Client(server.address) as client:
        while True:
            server.require_running()
            try:
                socket.create_connection(("127.0.0.1", server.port)).close()  # or gRPC would back off
                client.generate("Hello", max_tokens=1)
                return time.perf_counter() - began
            except (OSError, TokenloomError):
                time.sleep(0.03)


def _script_seconds(model: str) -> float:
    began, command = time.perf_counter(), [sys.executable, "-c", _PLAIN_SCRIPT, model]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | _WITH_BYTECODE
    ) as process:
        if not (process.stdout and process.stdout.readline()):
            raise RuntimeError("the transformers script failed")
        return time.perf_counter() - began


class _KernelClock:
    """An engine in this process, with nothing else running, and the time that its steps spend in the kernels."""

    def __init__(self, subject: Subject) -> None:
        from tokenloom_worker.ops.cpu import _native

        self._spent, run = 0.0, _native.Program.run

        def timed(program: Any) -> None:
            began = time.perf_counter()
            run(program)
            self._spent += time.perf_counter() - began

        _native.Program.run = timed  # type: ignore[method-assign,assignment]
        self._ours = InProcess(
            EngineOptions(str(subject.folder), device="cpu", quantize=subject.quantize, speculate="off")
        )

    def steps(self, traffic: Traffic) -> tuple[float, float]:
        """The median seconds of a step that decodes every request: in the kernels, and in all."""
        for prompt, length in zip(traffic.prompts, traffic.lengths, strict=True):
            self._ours.add(TokenRequest(prompt, Sampling(max_tokens=length, temperature=0)))
        kernels, wholes = list[float](), list[float]()
        while True:
            self._spent, began = 0.0, time.perf_counter()
            if (events := self._ours.engine.step()) is None:
                return statistics.median(kernels), statistics.median(wholes)
            if len(events) == len(traffic.prompts):
                kernels.append(self._spent)
                wholes.append(time.perf_counter() - began)


def overhead(context: Context) -> dict[str, Entry]:
    """A step as a client sees it, against the kernels' time alone. So it counts the cycles that the router takes."""
    setup, clock = ours.setup(context.subject), _KernelClock(context.subject)
    entry = Entry(settings=setup.settings)
    for name, prompt, answer in (("solo", 176, 32), ("batch", 2, 24)):
        requests = WORKLOADS[name].full.requests
        for _ in range(context.repeats * _TURNS // (1 if requests == 1 else 2)):
            traffic = Shape(requests, requests, prompt, answer).traffic(context.source)
            answers = context.engines.run(setup, traffic)
            # Only while all of them decode.
            first, last = max(each.tokens[0] for each in answers), min(each.tokens[-1] for each in answers)
            served = statistics.median(gaps(answers, first, last))
            kernels, whole = clock.steps(traffic)
            figures = {"step": served, "outside": 1 - kernels / served, "engine": (whole - kernels) / served}
            entry.add({f"{name} {figure}": value for figure, value in figures.items()})
    return {OURS: entry}


_scorer = functools.lru_cache(1)(Scorer)


def quality(context: Context) -> dict[str, Entry]:
    """Each engine's weights against float32, on the same real text."""
    subject, entries = context.subject, {}
    scorer = _scorer(subject.folder, subject.cache, "cpu", context.scale)

    def note(engine: str, nbytes: float, logits: Any) -> None:
        found = scorer.score(logits)
        entries[engine] = Entry(weight_bytes=nbytes)
        entries[engine].add({"perplexity change": found.change, "KL": found.divergence})

    note(OURS, *scorer.ours(quantize=subject.quantize))
    for kind in KINDS.get(subject.format, ())[:1] if "llama.cpp" in context.peers else ():
        build = LlamaCpp(subject.folder, subject.threads, subject.cache)
        note("llama.cpp", build.nbytes(kind), build.logits(kind, scorer.windows))
    for peer in (peer for peer in hosted.PEERS if peer in context.peers):
        for setup in hosted.PEERS[peer](subject, Demands(1, 0))[:1]:
            runner = context.engines.get(setup)
            assert isinstance(runner, hosted.Hosted)
            note(peer, runner.weight_bytes, [torch.from_numpy(runner.logits(scorer.windows))])
    return entries


CHECKS = {"stalls": stalls, "start": start, "overhead": overhead, "quality": quality}
