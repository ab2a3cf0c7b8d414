"""Times the batch workload with a LoRA for each request, beside the base model and peft. See the docs."""

import argparse
import contextlib
import random
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import peft
import torch
import transformers
import uvloop
from safetensors.torch import load_file, save_file

from benchmarks.engines import ours
from benchmarks.engines.transformers_peer import Generator
from benchmarks.harness.comparison import Comparison, EnginePool
from benchmarks.harness.interface import OURS, Setup
from benchmarks.harness.load import drive
from benchmarks.harness.processes import Server, serve
from benchmarks.harness.results import SPEED_HEADER, speed_lines, table
from benchmarks.harness.workloads import RATE, WORKLOADS, PromptSource, Shape, seconds
from tokenloom.config.model import DEFAULT_MODEL

BATCH = WORKLOADS["batch"].full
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


def _peft(model: str, folder: Path, names: Sequence[str], dtype: str) -> contextlib.nullcontext[Generator]:
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    tuned = peft.PeftModel.from_pretrained(base, folder / names[0], names[0], autocast_adapter_dtype=False)
    for name in names[1:]:
        tuned.load_adapter(folder / name, name, autocast_adapter_dtype=False)
    return contextlib.nullcontext(Generator(tuned.eval(), names))


def compare_batch(model: str, folder: Path, names: Sequence[str], repeats: int) -> None:
    own = [
        Setup(OURS, "", f"{len(names)} adapters", partial(ours.start, model, [f"--adapter-dir={folder}"], names)),
        Setup("the base model", "", "a worker without adapters", partial(ours.start, model, [])),
    ]
    peers = [
        Setup("peft", "", f"{peft.__version__}, {dtype}, adapter_names", partial(_peft, model, folder, names, dtype))
        for dtype in ("float32", "bfloat16")
    ]
    source = PromptSource(transformers.AutoConfig.from_pretrained(model).vocab_size)
    with contextlib.closing(EnginePool()) as engines:
        comparison = Comparison(WORKLOADS["batch"], source, engines)
        entries = comparison.run(own, comparison.choose(peers), repeats)
    print(table(SPEED_HEADER, speed_lines("batch", RATE, entries)))


def _seconds(server: Server, adapters: Sequence[str], shape: Shape) -> float:
    """Of one request for each name."""
    traffic = replace(shape, requests=len(adapters)).traffic(PromptSource(server.model.vocab_size))
    return seconds(uvloop.run(drive(server.address, traffic, adapters)))


def compare_zipf(model: str, folder: Path, names: Sequence[str], requests: int, shape: Shape) -> None:
    """The two have a server each, so that neither disturbs what the other has loaded."""
    drawn = random.Random(0).choices(names, [1 / rank for rank in range(1, len(names) + 1)], k=requests)
    few, taken, rates = list(names[: BATCH.requests]), 0.0, []
    with serve(model, f"--adapter-dir={folder}") as many, serve(model, f"--adapter-dir={folder}") as steady:
        _seconds(many, [""] * len(few), shape.scaled(1 / 4))
        _seconds(steady, few, shape.scaled(1 / 4))
        for turn, first in enumerate(range(0, requests, _TURN)):
            taken += _seconds(many, drawn[first : first + _TURN], shape)
            if turn % 4 == min(1, (requests - 1) // _TURN):
                rates.append(_TURN * shape.answer / _seconds(steady, few * (_TURN // len(few)), shape))
    rate, usual = requests * shape.answer / taken, statistics.harmonic_mean(rates)
    print(f"{requests} requests over {len(set(drawn))} of {len(names)} adapters: {rate:.1f} tokens/s")
    print(f"{len(few)} adapters: {usual:.1f} ({min(rates):.1f} to {max(rates):.1f}); ratio {rate / usual:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--parts", nargs="+", choices=["batch", "zipf"], default=["batch", "zipf"])
    parser.add_argument("--adapters", type=int, default=2000, help="that the zipf part registers")
    parser.add_argument("--requests", type=int, default=2000, help="that it sends")
    parser.add_argument("--tokens", type=int, default=BATCH.answer, help="in and out, in each of those")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        names = save_adapters(given.model, Path(folder), max(given.adapters * ("zipf" in given.parts), BATCH.requests))
        if "batch" in given.parts:
            compare_batch(given.model, Path(folder), names[: BATCH.requests], given.repeats)
        if "zipf" in given.parts:
            shape = replace(BATCH, prompt=given.tokens, answer=given.tokens)
            compare_zipf(given.model, Path(folder), names, given.requests, shape)
