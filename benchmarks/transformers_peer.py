"""transformers' `generate`, in this process, on one rectangular batch."""

import time
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.peer_files import width
from benchmarks.workloads import Contender, Workload


def contenders(folder: Path, threads: int, nf4: bool = False) -> list[Contender]:
    torch.set_num_threads(threads)
    found = []
    for dtype in ("float32", "bfloat16"):
        # Double quantization would only add to its work.
        bits = nf4 and transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
        options: dict[str, Any] = {"quantization_config": bits, "device_map": "cpu"} if bits else {}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
        size = width(sum({each.data_ptr(): each.nbytes for each in model.state_dict().values()}.values()), folder)
        kind = f"NF4 by bitsandbytes {metadata.version('bitsandbytes')} in {dtype}" if nf4 else dtype
        found.append(
            Contender("transformers", f"{kind}, {size}, {transformers.__version__}", partial(generation_seconds, model))
        )
    return found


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
            "transformers",
            f"{transformers.__version__}, {name}",
            partial(generation_seconds, model, **options),
            bool(options),
        )
        for name, options in caches.items()
    ]


def generation_seconds(model: Any, workload: Workload, **options: Any) -> float:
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
