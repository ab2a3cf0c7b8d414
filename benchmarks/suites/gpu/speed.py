"""Times the engine beside transformers and the device's ceilings, on random weights. It needs no network."""

import argparse
import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.engines.in_process import InProcess
from benchmarks.harness import workloads
from benchmarks.harness.comparison import Comparison, EnginePool
from benchmarks.harness.costs import BITS, Costs
from benchmarks.harness.interface import OURS, Runner, Setup
from benchmarks.harness.results import SPEED_HEADER, Entry, speed_lines, table
from benchmarks.harness.workloads import PromptSource, Workload
from benchmarks.suites.gpu.run import LLAMA, SHAPES
from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom.serving.logs import configure_logging
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import describe
from tokenloom_worker.ops.checks.timing import Ceilings, measure_ceilings

WORKLOADS = {name: workloads.WORKLOADS[name] for name in ("solo", "batch", "prefill")}
WORKLOADS["batch"] = WORKLOADS["batch"].resized(256)


def costs_of(model: Path, quantize: str | None = None, kv_cache_dtype: str = "auto") -> Costs:
    config = json.loads((model / "config.json").read_text())
    dtype = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "float32")
    return Costs(describe(Config(config))[0], dtype.itemsize, quantize, kv_cache_dtype)


def running(runner: Runner, settings: str = "", engine: str = OURS) -> Setup:
    """For an engine that has started."""
    return Setup(engine, "", settings, lambda: contextlib.nullcontext(runner))


def measure(
    workload: Workload, vocab_size: int, ours: Sequence[Setup], peers: Sequence[Setup], repeats: int
) -> dict[str, Entry]:
    with contextlib.closing(EnginePool()) as engines:
        comparison = Comparison(workload, PromptSource(vocab_size), engines)
        return comparison.run(ours, comparison.choose(peers), repeats)


def ceiling(workload: Workload, costs: Costs, ceilings: Ceilings) -> float:
    return costs.best_rates(workload.full.traffic(PromptSource(1)), ceilings)[workload.judged[0]]


def _transformers(model: Path, place: torch.device, compiled: bool) -> list[Setup]:
    """Both settings share one model, whose random weights are made on the device."""
    import transformers

    from benchmarks.engines.transformers_peer import Generator

    config = transformers.AutoConfig.from_pretrained(model)
    with place:
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()
    caches: dict[str, dict[str, Any]] = {"dynamic cache": {}}
    if compiled:
        caches["static cache, compiled"] = {"cache_implementation": "static"}
    version = transformers.__version__
    return [running(Generator(network, **it), f"{version}, {name}", "transformers") for name, it in caches.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=SHAPES / LLAMA, help="a folder with a config.json")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peer", choices=("compiled", "eager", "none"), default="compiled", help="of transformers")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quantize", choices=BITS, help="of tokenloom; the peer keeps its 16 bits")
    parser.add_argument("--kv-cache-dtype", choices=("auto", "int8", "fp8"), default="auto")
    parser.add_argument("--batch-invariant", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--no-cuda-graphs", dest="graphs", action="store_false")
    given = parser.parse_args()
    configure_logging("benchmark", "info")

    costs = costs_of(given.model, given.quantize, given.kv_cache_dtype)
    chosen = {name: WORKLOADS[name] for name in given.workloads}
    # Room for the largest workload, and not the default share of the memory, since the peer needs its own.
    tokens = max(each.full.requests * (each.full.demands.context + 16) for each in chosen.values())
    options = EngineOptions(
        str(given.model),
        device=given.device,
        load_format="dummy",
        kv_cache_memory=tokens * costs.token_bytes,
        quantize=given.quantize,
        kv_cache_dtype=given.kv_cache_dtype,
        batch_invariant=given.batch_invariant,
        cuda_graphs=given.graphs,
    )
    try:
        ours = InProcess(options)
    except StartupError as error:
        raise SystemExit(str(error)) from None
    card, device, ceilings = ours.engine.card, ours.device, measure_ceilings(ours.device)
    modes = filter(None, [given.quantize, given.kv_cache_dtype != "auto" and f"{given.kv_cache_dtype} cache"])
    settings = ", ".join([f"{card.kernels} kernels", *modes, *(f"{op} fell back" for op in ours.engine.fallbacks)])
    peers = [] if given.peer == "none" else _transformers(given.model, device.place, given.peer == "compiled")

    print(f"{given.model.name} in {card.dtype} on {device.name}; torch {torch.__version__}")
    print(f"At best {ceilings.bandwidth / 1e9:,.0f} GB/s and {ceilings.arithmetic / 1e12:,.2f} TFLOP/s")
    for name, workload in chosen.items():
        entries = measure(workload, card.vocab_size, [running(ours, settings)], peers, given.repeats)
        [figure], best = workload.judged, ceiling(workload, costs, ceilings)
        last = (name, "ceiling", f"{best:.1f}", "", f"{entries[OURS].median(figure) / best:.0%}", "")
        print(f"\n{table(SPEED_HEADER, [*speed_lines(name, figure, entries), last])}", flush=True)
