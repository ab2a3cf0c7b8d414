"""Times the engine beside transformers and the device's ceilings, on random weights. It needs no network."""

import argparse
import itertools
import json
import random
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks import transformers_generate
from benchmarks.costs import BITS, Costs
from benchmarks.turns import HEADER, measure, table_rows
from benchmarks.workloads import WORKLOADS as RECTANGLES
from benchmarks.workloads import Contender, Workload
from tokenloom.config.engine import EngineOptions
from tokenloom.errors import StartupError
from tokenloom.serving.logs import configure_logging
from tokenloom.tokens import Sampling, TokenRequest
from tokenloom_worker.engine import Engine
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import describe
from tokenloom_worker.ops.timing import measure_ceilings
from tokenloom_worker.startup import start_engine

LLAMA_8B = Path(__file__).parent / "llama-3.1-8b"
WORKLOADS = RECTANGLES | {"batch": Workload(256, 128, 128)}
_keys = itertools.count()


def _seconds(engine: Engine, workload: Workload) -> float:
    sampling, vocabulary = Sampling(max_tokens=workload.output_tokens, temperature=0), range(engine.card.vocab_size)
    prompts = [random.choices(vocabulary, k=workload.input_tokens) for _ in range(workload.requests)]
    start, tokens = time.perf_counter(), 0
    for prompt in prompts:
        engine.add(next(_keys), TokenRequest(prompt, sampling))
    while (events := engine.step()) is not None:
        tokens += sum(len(event.token_ids) for event in events)
    seconds = time.perf_counter() - start
    if tokens != workload.requests * workload.output_tokens:
        raise SystemExit(f"tokenloom gave {tokens} tokens, not {workload.requests * workload.output_tokens}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu benchmark", description=__doc__)
    parser.add_argument("--model", type=Path, default=LLAMA_8B, help="a folder with a config.json")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peer", choices=("compiled", "eager", "none"), default="compiled", help="of transformers")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quantize", choices=BITS, help="of tokenloom; the peer keeps its 16 bits")
    parser.add_argument("--kv-cache-dtype", choices=("auto", "int8", "fp8"), default="auto")
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--no-cuda-graphs", dest="graphs", action="store_false")
    given = parser.parse_args()
    configure_logging("benchmark", "info")

    config = json.loads((given.model / "config.json").read_text())
    dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    costs = Costs(describe(Config(config))[0], getattr(torch, dtype).itemsize, given.quantize, given.kv_cache_dtype)
    workloads = {name: WORKLOADS[name] for name in given.workloads}
    # Room for the largest workload, and not the default share of the memory, since the peer needs its own.
    tokens = max(each.requests * (each.input_tokens + each.output_tokens + 16) for each in workloads.values())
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
        engine = start_engine(options)
    except StartupError as error:
        raise SystemExit(str(error)) from None
    device = engine.runner.stage.device
    ceilings = measure_ceilings(device)
    modes = filter(None, [given.quantize, given.kv_cache_dtype != "auto" and f"{given.kv_cache_dtype} cache"])
    settings = ", ".join([f"{engine.card.kernels} kernels", *modes, *(f"{op} fell back" for op in engine.fallbacks)])
    contenders = [ours := Contender("tokenloom", settings, partial(_seconds, engine))]
    if given.peer != "none":
        contenders += transformers_generate.dummy_contenders(given.model, device.place, given.peer == "compiled")

    print(f"{given.model.name} in {dtype} on {device.name}; torch {torch.__version__}")
    print(
        f"At best {ceilings.bandwidth / 1e9:,.0f} GB/s and {ceilings.arithmetic / 1e12:,.2f} TFLOP/s\n",
        *HEADER,
        sep="\n",
    )
    for name, workload in workloads.items():
        print(name, file=sys.stderr)
        results = measure(contenders, workload, given.repeats)
        ceiling = workload.counted_tokens / costs.least_seconds(workload, ceilings)
        share = statistics.median(results[ours]) / ceiling
        print(
            *table_rows(name, results, ours),
            f"| {name} | ceiling | {ceiling:.1f} | | {share:.0%} | |",
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
