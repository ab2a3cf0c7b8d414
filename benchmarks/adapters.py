"""Times the batch workload with a LoRA for each request, beside the base model and peft. See docs/adapters.md."""

import argparse
import asyncio
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
import uvloop
from safetensors.torch import load_file, save_file

from benchmarks import turns
from benchmarks.tokenloom_server import Server, serve
from benchmarks.transformers_generate import generation_seconds
from benchmarks.workloads import WORKLOADS, Contender, Workload
from tokenloom.client import AsyncClient
from tokenloom.config.model import DEFAULT_MODEL
from tokenloom.load import random_prompts

BATCH = WORKLOADS["batch"]
_WEIGHTS = "adapter_model.safetensors"
_TURN = 4 * BATCH.requests  # requests


def save_adapters(model: str, folder: Path, count: int) -> list[str]:
    """Rank 16 on the attention projections, each with weights of its own."""
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    peft.get_peft_model(base, config).save_pretrained(str(folder / ".first"))
    shapes = {name: tensor.shape for name, tensor in load_file(folder / ".first" / _WEIGHTS).items()}
    sizes = [shape.numel() for shape in shapes.values()]
    pool = (torch.randn(sum(sizes) + count) * 0.01).to(base.dtype)
    names = [f"tuned{index}" for index in range(count)]
    for index, adapter in enumerate(names):
        (own := folder / adapter).mkdir()
        shutil.copy(folder / ".first/adapter_config.json", own)
        parts = pool[index:][: sum(sizes)].split(sizes)
        save_file(
            {name: part.view(shapes[name]).clone() for name, part in zip(shapes, parts, strict=True)}, own / _WEIGHTS
        )
    return names


def served_seconds(server: Server, adapters: Sequence[str], workload: Workload) -> float:
    """One request for each name, with `workload.requests` in flight."""
    queue = zip(adapters, random_prompts(len(adapters), workload.input_tokens, server.model.vocab_size), strict=True)

    async def work_through(client: AsyncClient) -> None:
        for adapter, prompt in queue:
            settings: dict[str, Any] = {"max_tokens": workload.output_tokens, "temperature": 0, "ignore_eos": True}
            stream = client.stream(adapter=adapter, prompt_token_ids=prompt, **settings)
            received = sum([len(choice.token_ids) async for response in stream for choice in response.choices])
            if received != workload.output_tokens:
                raise SystemExit(f"a stream had {received} tokens, not {workload.output_tokens}")

    async def drive() -> float:
        async with AsyncClient(server.address) as client:
            await client.list_models()  # connects
            start = time.perf_counter()
            await asyncio.gather(*(work_through(client) for _ in range(workload.requests)))
            return time.perf_counter() - start

    return uvloop.run(drive())


def peft_contender(model: str, folder: Path, names: Sequence[str], dtype: str) -> Contender:
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    tuned = peft.PeftModel.from_pretrained(base, folder / names[0], names[0], autocast_adapter_dtype=False)
    for name in names[1:]:
        tuned.load_adapter(folder / name, name, autocast_adapter_dtype=False)
    seconds = partial(generation_seconds, tuned.eval(), adapter_names=list(names))
    return Contender("peft", f"{peft.__version__}, {dtype}, adapter_names", seconds)


def compare_batch(model: str, folder: Path, names: Sequence[str], repeats: int) -> None:
    with serve(model, f"--adapter-dir={folder}") as adapted, serve(model) as plain:
        ours = Contender("tokenloom", f"{len(names)} adapters", partial(served_seconds, adapted, names))
        base = Contender(
            "the base model", "a worker without adapters", partial(served_seconds, plain, [""] * len(names))
        )
        peers = [peft_contender(model, folder, names, dtype) for dtype in ("float32", "bfloat16")]
        results = turns.measure([ours, base, *peers], BATCH, repeats, BATCH.quarter)
    print(*turns.HEADER, *turns.table_rows("batch", results, ours), sep="\n")


def compare_zipf(model: str, folder: Path, names: Sequence[str], requests: int, workload: Workload) -> None:
    """The two have a server each, so that neither disturbs what the other has loaded."""
    drawn = random.Random(0).choices(names, [1 / rank for rank in range(1, len(names) + 1)], k=requests)
    few, seconds, rates = list(names[: BATCH.requests]), 0.0, []
    with serve(model, f"--adapter-dir={folder}") as many, serve(model, f"--adapter-dir={folder}") as steady:
        served_seconds(many, [""] * len(few), BATCH.quarter), served_seconds(steady, few, BATCH.quarter)
        for turn, first in enumerate(range(0, requests, _TURN)):
            seconds += served_seconds(many, drawn[first : first + _TURN], workload)
            if turn % 4 == min(1, (requests - 1) // _TURN):
                steady_seconds = served_seconds(steady, few * (_TURN // len(few)), workload)
                rates.append(_TURN * workload.output_tokens / steady_seconds)
    rate, usual = requests * workload.output_tokens / seconds, statistics.harmonic_mean(rates)
    print(f"{requests} requests over {len(set(drawn))} of {len(names)} adapters: {rate:.1f} tokens/s")
    print(f"{len(few)} adapters: {usual:.1f} ({min(rates):.1f} to {max(rates):.1f}); ratio {rate / usual:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--parts", nargs="+", choices=["batch", "zipf"], default=["batch", "zipf"])
    parser.add_argument("--adapters", type=int, default=2000, help="that the zipf part registers")
    parser.add_argument("--requests", type=int, default=2000, help="that it sends")
    parser.add_argument("--tokens", type=int, default=BATCH.output_tokens, help="in and out, in each of those")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        names = save_adapters(given.model, Path(folder), max(given.adapters * ("zipf" in given.parts), BATCH.requests))
        if "batch" in given.parts:
            compare_batch(given.model, Path(folder), names[: BATCH.requests], given.repeats)
        if "zipf" in given.parts:
            compare_zipf(
                given.model, Path(folder), names, given.requests, Workload(BATCH.requests, given.tokens, given.tokens)
            )


if __name__ == "__main__":
    main()
