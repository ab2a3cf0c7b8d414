"""Measures a start's time and peak memory, with no weight cache, a cold one and a warm one. Linux only."""

import argparse
import json
import math
import multiprocessing
import re
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from tokenloom.config.engine import EngineOptions
from tokenloom.config.model import DEFAULT_MODEL


def _status(name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def _start(options: EngineOptions, tiny: str) -> str:
    """In a new process. The base is its peak once a model of no size has started."""
    from tokenloom_worker.loading.model import find_model
    from tokenloom_worker.parallel.split import Split
    from tokenloom_worker.startup.engine import start_engine
    from tokenloom_worker.weights.files import find_weight_files

    start_engine(replace(options, model=tiny, load_format="dummy"))
    files = find_weight_files(find_model(options, Split()).source, None)
    infos = [info for file in files for name, info in file.infos().items() if name.endswith("weight")]
    largest = max(math.prod(each.shape) * (4 if each.dtype == "float32" else 2) for each in infos)
    base, started = _status("VmHWM"), time.perf_counter()
    engine = start_engine(options)
    seconds, [weights] = time.perf_counter() - started, engine.weight_bytes
    sizes = (_status("VmHWM"), base + weights + largest, base, weights, largest)
    return f"{seconds:.2f} | " + " | ".join(f"{size / 1e6:.0f}" for size in sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="auto")
    given = parser.parse_args()
    print("| weight cache | seconds | peak MB | budget | base | weights | largest tensor |\n|---|" + "--:|" * 6)
    with tempfile.TemporaryDirectory() as folder:
        sizes = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 16)
        tiny = sizes | {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1}
        Path(folder, "config.json").write_text(json.dumps(tiny))
        # A small cache, whose pages the warm-up would otherwise add to the peak.
        options = EngineOptions(
            given.model,
            device="cpu",
            dtype=given.dtype,
            max_model_len=64,
            kv_cache_memory=16 << 20,
            weight_cache_dir=folder,
        )
        for name in ("off", "cold", "warm"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(f"| {name} | {pool.apply(_start, (replace(options, weight_cache=name != 'off'), folder))} |")
