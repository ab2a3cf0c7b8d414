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


def _seconds(model: Any, workload: Workload) -> float:
    prompts = torch.randint(model.config.vocab_size, (workload.requests, workload.input_tokens))
    length = workload.output_tokens
    start = time.perf_counter()
    with torch.inference_mode():
        result = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=length,
            max_new_tokens=length,
        )
    seconds = time.perf_counter() - start
    if result.shape[1] != workload.input_tokens + length:
        raise SystemExit(f"transformers gave {result.shape[1] - workload.input_tokens} tokens, not {length}")
    return seconds
