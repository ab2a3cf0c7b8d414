"""The CPU time that the host spends on a GPU step, on a simulated GPU whose launches do nothing. It needs no GPU."""

import argparse
import importlib
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.engines.in_process import InProcess
from benchmarks.harness.results import table
from tokenloom.config.engine import EngineOptions
from tokenloom.protocol.tokens import Sampling, TokenRequest
from tokenloom_worker.server.collector import settle_collector

# A graph costs the host one launch, whatever its model. The head is small, since torch multiplies it here.
_MODEL = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
_MODEL |= {"num_hidden_layers": 1, "vocab_size": 16, "max_position_embeddings": 2048, "dtype": "float32"}
_PROMPT = 128
_CASES = (  # streams, their temperature, and whether a prompt joins each step
    (1, 0.0, False),
    (32, 0.0, False),
    (256, 0.0, False),
    (256, 0.8, False),
    (32, 0.0, True),
    (250, 0.0, True),
)


def start_stubbed(folder: Path) -> InProcess:
    import pytest

    os.environ["TRITON_INTERPRET"] = "1"
    simulation, patch = importlib.import_module("tests.support.simulated_gpu"), pytest.MonkeyPatch()
    simulation.simulate_gpu(patch)
    simulation.stub_launches(patch)
    patch.setattr(simulation.Graph, "replay", lambda graph: None)
    patch.setattr("tokenloom_worker.ops.cuda.kernels.sampling.sample", lambda logits, settings, tokens: tokens.zero_())
    ones = np.ones(1024, np.int32)
    patch.setattr("tokenloom_worker.ops.cuda.queue.CudaQueue.download", lambda _, tokens: lambda: ones[: len(tokens)])
    (folder / "config.json").write_text(json.dumps(_MODEL))
    return InProcess(EngineOptions(str(folder), device="cuda", load_format="dummy", kv_cache_memory=512 << 20))


def step_seconds(
    ours: InProcess, streams: int, temperature: float, arrivals: bool, steps: int
) -> tuple[list[float], list[float]]:
    """For each step: this thread's CPU time, in which other processes count for little, and the time that passed."""

    def add(max_tokens: int) -> int:
        sampling = Sampling(max_tokens=max_tokens, temperature=temperature)
        return ours.add(TokenRequest([2] * _PROMPT, sampling, cache_salt=str(time.monotonic_ns())))

    keys, cpu, wall = [add(2 * steps + 100) for _ in range(streams)], [], []
    for _ in range(2 + streams // 12 + steps):
        if arrivals:
            add(1)
        began = time.thread_time(), time.perf_counter()
        ours.engine.step()
        cpu.append(time.thread_time() - began[0])
        wall.append(time.perf_counter() - began[1])
    for key in keys:
        ours.engine.abort(key)
    while ours.engine.step() is not None:
        pass
    return cpu[-steps:], wall[-steps:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=128, help="that are timed in each case; default: %(default)s")
    steps, lines = parser.parse_args().steps, []
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        ours = start_stubbed(Path(folder))
    settle_collector()  # as a worker does
    for streams, temperature, arrivals in _CASES:
        taken, _ = step_seconds(ours, streams, temperature, arrivals, steps)
        kind = f"{'sampled' if temperature else 'greedy'}{f', and a prompt of {_PROMPT}' * arrivals}"
        lines.append(
            (str(streams), kind, *(f"{each(taken) * 1e3:.2f}" for each in (statistics.median, statistics.mean)))
        )
    print(table("streams|step|median (ms)|mean (ms)", lines))
