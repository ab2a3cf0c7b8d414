"""What each model gets when `tokenloom serve` has several: the flags that apply to it, and its share of the memory."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tokenloom.cli.entry_points import provided
from tokenloom.cli.supervisor import named
from tokenloom.config.device import DeviceOptions
from tokenloom.config.engine import EngineOptions
from tokenloom.config.flags import options_of
from tokenloom.config.model import ModelOptions
from tokenloom.config.weights import WeightCacheOptions
from tokenloom.errors import StartupError, TokenloomError
from tokenloom.memory_shares import Demand, divide
from tokenloom.protocol.pooling import Task
from tokenloom.serving.lifecycle import describe_exit

T = TypeVar("T")

# These describe one checkpoint.
_OF_ONE_MODEL = (
    *("served_model_name", "revision", "subfolder", "variant", "tokenizer"),
    *("delta_base", "bundled_adapter", "scales_dir"),
)
# These name files that fit one model, so only one may generate.
_OF_ONE_GENERATOR = ("chat_template", "adapter", "adapter_dir", "merge_adapter")
# Beside a model that generates, one that embeds or reranks gets only these.
_OF_ALL = {
    *(each.name for group in (ModelOptions, DeviceOptions, WeightCacheOptions) for each in options_of(group)),
    *("quantize", "quantize_embeddings", "activation_rounding", "outlier_threshold", "double_quantization"),
    *("memory_fraction", "memory_share", "step_timeout"),
}
_DEFAULTS = EngineOptions()


@dataclass(frozen=True)
class Allotment:
    options: EngineOptions
    task: Task
    least: int  # bytes, for all its workers
    most: int


def allot(engine: EngineOptions, models: Sequence[str], workers: int) -> list[Allotment]:
    """Reads the models' configs, and no weights."""
    if twice := next((name for name in models if models.count(name) > 1), None):
        raise StartupError(f"MODEL names {twice} twice; for more workers of it, give --workers")
    if flag := _first_set(engine, _OF_ONE_MODEL):
        other = "--model-alias gives further names" if flag == "--served-model-name" else _advice(flag)
        raise StartupError(f"{flag} is for one model, and there are {len(models)}; {other}")
    return _in_another_process(partial(plan_models, engine, models, workers))


def plan_models(engine: EngineOptions, models: Sequence[str], workers: int) -> list[Allotment]:
    """It imports torch."""
    common = EngineOptions(**{name: getattr(engine, name) for name in _OF_ALL})
    kinds = [_ask("kind", replace(common, model=name)) for name in models]
    tasks = [task for task, _ in kinds]
    _check_generator_flags(engine, tasks.count(Task.GENERATE))
    chosen = []
    for name, (task, context) in zip(models, kinds, strict=True):
        own = replace(engine if task is Task.GENERATE or Task.GENERATE not in tasks else common, model=name)
        if engine.max_model_len:
            own = replace(own, max_model_len=min(engine.max_model_len, context))
        chosen.append(own)
    demands: list[Demand] = [_ask("demand", each, workers) for each in chosen]
    return [
        Allotment(
            replace(own, memory_share=share * engine.memory_share), task, demand.least, int(share * demand.budget)
        )
        for own, task, demand, share in zip(chosen, tasks, demands, divide(demands), strict=True)
    ]


def _ask(question: str, options: EngineOptions, *more: int) -> Any:
    try:
        return provided("tokenloom.memory", question)(options, *more)
    except StartupError as error:
        raise StartupError(named(options.model, str(error))) from None


def _check_generator_flags(engine: EngineOptions, generators: int) -> None:
    drafts = engine.speculate not in ("auto", "off", "ngram")
    if generators != 1 and (flag := _first_set(engine, (*_OF_ONE_GENERATOR, *["speculate"] * drafts))):
        raise StartupError(f"{flag} is for the one model that generates, and {generators} do; {_advice(flag)}")


def _first_set(engine: EngineOptions, names: Sequence[str]) -> str | None:
    given = (each for each in options_of(EngineOptions) if getattr(engine, each.name) != getattr(_DEFAULTS, each.name))
    return next((each.flag for each in given if each.name in names), None)


def _advice(flag: str) -> str:
    return f"give {flag} to a `tokenloom worker` for that model, behind one `tokenloom router`"


def _in_another_process(work: Callable[[], T]) -> T:
    """So that the supervisor, which stays, holds neither torch nor a GPU."""

    def run(results: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with this process
        try:
            results.send(work())
        except TokenloomError as error:
            results.send(error)

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=run, args=(theirs,), daemon=True)
    with theirs:
        process.start()
    try:
        result: T | TokenloomError = ours.recv()
    except EOFError:
        process.join()
        raise StartupError(f"the process that plans the memory {describe_exit(process.exitcode or 0)}") from None
    process.join()
    if isinstance(result, TokenloomError):
        raise result
    return result
