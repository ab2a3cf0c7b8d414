"""`tokenloom serve` on random weights, timed from a client through the router."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.engines.ours import Served
from benchmarks.harness.processes import serve
from benchmarks.harness.workloads import WORKLOADS, PromptSource, poisson, seconds
from benchmarks.suites.gpu.engines import TOY_CACHE, record_ceilings, record_speed
from benchmarks.suites.gpu.isolation import run_parallel
from benchmarks.suites.gpu.kernels import llama_shape, open_checking
from benchmarks.suites.gpu.run import LLAMA, Run
from tokenloom_worker.ops.checks.timing import Ceilings

_LOADS = (0.3, 0.6, 0.85)  # of the rate that it sustains when it is never short of requests
_ARRIVAL_SECONDS = 8


def steady_arrivals(run: Run) -> None:
    """With steady arrivals most steps carry a prompt, which a single burst of requests hides."""
    with _timed(run) as served:
        mixed, source = WORKLOADS["mixed"].resized(run.sized(256, 4)), PromptSource(served.server.model.vocab_size)
        mixed = mixed.scaled(run.sized(1, 1 / 20))
        figures = mixed.read(mixed.full, traffic := mixed.full.traffic(source), answers := served.run(traffic))
        run.record("mixed", **figures)
        capacity = len(answers) / seconds(answers)
        for load in run.sized(_LOADS, _LOADS[-1:]):
            shape = replace(mixed.full, requests=run.sized(max(round(load * capacity * _ARRIVAL_SECONDS), 8), 8))
            traffic, began = poisson(shape.traffic(source), load * capacity), time.process_time()
            answers = served.run(traffic)
            # Near 1, the client and not the server was the limit.
            client_busy = (time.process_time() - began) / seconds(answers)
            figures = mixed.read(shape, traffic, answers)
            run.record(
                f"arrivals at {load:.0%}", requests_per_second=load * capacity, client_busy=client_busy, **figures
            )


def fp8(run: Run) -> None:
    with _timed(run, "fp8"):
        pass


@contextlib.contextmanager
def _timed(run: Run, quantize: str | None = None) -> Iterator[Served]:
    """A server whose speed in the three workloads has been recorded."""
    # In another process, so that this one holds none of the GPU's memory.
    if run_parallel({"ceilings": partial(_measure_ceilings, run)}):
        raise SystemExit("the device's ceilings could not be measured")
    rates = next(result for result in reversed(run.recorded()) if result["what"] == "ceilings")
    ceilings = Ceilings(rates["GB_per_second"] * 1e9, rates["TFLOP_per_second"] * 1e12)
    _write_tokenizer(model := run.model(LLAMA), llama_shape(run).vocabulary)
    flags = [f"--device={run.device}", "--load-format=dummy", "--speculate=off", "--log-level=info"]
    flags += [
        *[f"--quantize={quantize}"] * bool(quantize),
        *run.sized([], [f"--kv-cache-memory={TOY_CACHE}", "--threads=1"]),
    ]
    began = time.monotonic()
    with serve(str(model), *flags) as server:
        fallbacks = asyncio.run(server.metric("tokenloom_worker_op_fallback"))
        run.record("start", seconds=time.monotonic() - began, fallbacks=fallbacks)
        record_speed(run, served := Served(server), model, ceilings, quantize)
        yield served
    if fallbacks:
        raise SystemExit("some ops fell back to the reference; the log names them")


def _measure_ceilings(run: Run) -> None:
    record_ceilings(run, open_checking(run, llama_shape(run).probe(torch.bfloat16)))


def _write_tokenizer(folder: Path, size: int) -> None:
    """The bytes, and made-up words, so that the router has text to decode as it would with a real model."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += (f"\u0120w{index}" for index in range(size - len(pieces)))
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
