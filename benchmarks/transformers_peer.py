"""transformers' `generate`, in this process, on one rectangular batch."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.workloads import Contender, Workload


def contenders(folder: Path, threads: int) -> list[Contender]:
    torch.set_num_threads(threads)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return [
        Contender("transformers", f"{transformers.__version__}, {dtype}", partial(_seconds, load(folder, dtype=dtype)))
        for dtype in ("float32", "bfloat16")
    ]


def dummy_contenders(folder: Path, place: torch.device, compiled: bool) -> list[Contender]:
    """Random weights from config.json, made on the device. A static cache has `generate` compile its decode step."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with place:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()
    caches: dict[str, dict[str, Any]] = {"dynamic cache": {}}
    if compiled:
        caches["static cache, compiled"] = {"cache_implementation": "static"}
    return [
        Contender(
            "transformers", f"{transformers.__version__}, {name}", partial(_seconds, model, **options), bool(options)
        )
        for name, options in caches.items()
    ]


def _seconds(model: Any, workload: Workload, **options: str) -> float:
    prompts = torch.randint(model.config.vocab_size, (workload.requests, workload.input_tokens)).to(model.device)
    length = workload.output_tokens
    start = time.perf_counter()
    with torch.inference_mode():
        result = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=length,
            max_new_tokens=length,
            **options,
        ).cpu()
    seconds = time.perf_counter() - start
    if result.shape[1] != workload.input_tokens + length:
        raise SystemExit(f"transformers gave {result.shape[1] - workload.input_tokens} tokens, not {length}")
    return seconds
