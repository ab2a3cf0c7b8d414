"""`tokenloom status`: a router's models and workers, once or as they change."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenloom.cli.target import Target, connect, generates, ready_models
from tokenloom.config.flags import Command, option, period
from tokenloom.errors import DeadlineExceededError, UnavailableError, some_of

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tokenloom.client import Client
    from tokenloom.v1.inference_pb2 import Model

_SHOWN_ADAPTERS = 20
_PATIENCE = 5.0  # seconds


@dataclass(frozen=True)
class Watching:
    watch: bool = option(False, "Keep the view up to date, and add tokens a second. Ctrl-C leaves.")
    interval: float = option(1.0, "How often --watch refreshes.", period, "SECONDS")


def _status(watching: Watching, target: Target) -> None:
    from rich.console import Console, Group
    from rich.live import Live

    console = Console(highlight=False, markup=False, emoji=False)
    with connect(target) as client:
        if not watching.watch:
            for part in _view(ready_models(client, target), None):
                console.print(part, soft_wrap=isinstance(part, str))
            return
        frames = (Group(*parts) for parts in _frames(client, target, watching.interval))
        with contextlib.suppress(KeyboardInterrupt):
            if console.is_terminal and not console.is_dumb_terminal:
                with Live(console=console, auto_refresh=False) as live:
                    for frame in frames:
                        live.update(frame, refresh=True)
            for frame in frames:
                console.print(frame, "")


def _frames(client: Client, target: Target, interval: float) -> Iterator[list[RenderableType]]:
    """A router that goes away is shown as such, since it may come back."""
    counts: dict[str, int] = {}
    then = 0.0
    while True:
        heading = f"{target.address} at {time.strftime('%H:%M:%S')}"
        try:
            models = client.list_models(timeout=_PATIENCE)
        except (UnavailableError, DeadlineExceededError):
            counts = {}
            yield [f"{heading}: the router does not answer"]
        else:
            now, before = time.monotonic(), counts
            counts = {worker.address: worker.generated_tokens for model in models for worker in model.workers}
            # A worker's count starts again when the router connects to it anew.
            rates = {at: (counts[at] - was) / (now - then) for at, was in before.items() if counts.get(at, -1) >= was}
            then = now
            yield [heading if models else f"{heading}: no worker is ready", *_view(models, rates)]
        time.sleep(interval)


def _view(models: Sequence[Model], rates: Mapping[str, float] | None) -> Iterator[RenderableType]:
    from rich.table import Column, Table

    for model in models:
        answers = "reproducible" if model.reproducible else "not bit-reproducible"
        images = f", up to {model.max_images} images" if model.max_images else ""
        cache = f"{model.kv_cache_dtype} KV cache" if model.kv_cache_dtype not in ("", model.dtype) else ""
        types = ", ".join(filter(None, (model.dtype, model.quantization, cache)))
        task = {"embed": f"embeds in {model.dimensions} dimensions, ", "rerank": "reranks, "}.get(model.task, "")
        yield f"{model.name}: {task}{types}, context {model.max_model_len}{images}, {answers}"

        workers = model.workers
        figures = {
            "running": [str(each.running) for each in workers],
            "waiting": [str(each.waiting) for each in workers],
        }
        if generates(model):
            figures["KV cache"] = [f"{each.kv_cache_usage:.0%}" for each in workers]
        totals = [
            f"{sum(each.running for each in workers)} running",
            f"{sum(each.waiting for each in workers)} waiting",
        ]
        totals.append(f"{model.queued} queued in the router")
        if model.adapters:
            figures["adapters"] = [str(len(each.loaded_adapters)) for each in workers]
        if rates is not None and generates(model):
            figures["tokens/s"] = [f"{rates[each.address]:.0f}" if each.address in rates else "" for each in workers]
            if known := [rates[each.address] for each in workers if each.address in rates]:
                totals.append(f"{sum(known):.0f} tokens/s")
        numbers = (Column(name, justify="right") for name in figures)
        table = Table(Column("worker", no_wrap=True), "device", "kernels", *numbers, box=None)
        for worker, *row in zip(workers, *figures.values(), strict=True):
            table.add_row(worker.address, worker.device, worker.kernels, *row)
        yield table
        yield f"in all: {', '.join(totals)}"
        if model.prompts:
            yield f"prompts: {', '.join(f'{name} {text!r}' for name, text in sorted(model.prompts.items()))}"
        if model.adapters:
            yield f"adapters: {some_of(model.adapters[:_SHOWN_ADAPTERS], len(model.adapters))}"


COMMAND = Command(
    "Show a running server's models, workers, queues and cache use.",
    (Watching, Target),
    _status,
    examples=("", "--watch"),
)
