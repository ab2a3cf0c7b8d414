"""Whole models on random weights, with the engine in this process: speed, equal answers, a full cache, a profile."""

import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.engines.in_process import InProcess
from benchmarks.harness.interface import Runner
from benchmarks.harness.workloads import PromptSource, Shape, Workload, seconds
from benchmarks.suites.gpu import host, rehearsal, speed
from benchmarks.suites.gpu.run import LLAMA, QWEN_MOE, Run
from tokenloom.config.engine import EngineOptions
from tokenloom.protocol.tokens import Sampling, TokenRequest
from tokenloom_worker.ops.checks.timing import Ceilings, measure_ceilings
from tokenloom_worker.ops.device import Device
from tokenloom_worker.runner.runner import Runner as StepRunner
from tokenloom_worker.server.collector import settle_collector

_EXPERT_LAYERS = 12  # of 48, since loading all 61 GB would take the part's whole time
_SMALL_CACHE = 12 << 30  # room for the workloads; the default size has a part of its own
TOY_CACHE = 1 << 18


def workloads(run: Run) -> dict[str, Workload]:
    toys = {name: each.resized(min(each.full.in_flight, 4)).scaled(1 / 16) for name, each in speed.WORKLOADS.items()}
    return run.sized(speed.WORKLOADS, toys)


def record_speed(run: Run, runner: Runner, model: Path, ceilings: Ceilings, quantize: str | None = None) -> None:
    costs = speed.costs_of(model, quantize)
    for name, workload in workloads(run).items():
        [entry] = speed.measure(workload, costs.spec.vocab_size, [speed.running(runner)], [], run.sized(3, 1)).values()
        [figure], ceiling = workload.judged, speed.ceiling(workload, costs, ceilings)
        rate = entry.median(figure)
        run.record(name, tokens_per_second=rate, of_ceiling=rate / ceiling, repeats=entry.figures[figure])


def start(run: Run, model: Path, memory: int | None = _SMALL_CACHE, **options: Any) -> InProcess:
    began, memory = time.monotonic(), run.sized(memory, TOY_CACHE)
    options |= {"device": run.device, "load_format": "dummy", "kv_cache_memory": memory, "speculate": "off"}
    options["threads"] = run.sized(None, 1)
    ours = InProcess(EngineOptions(str(model), **options))
    settle_collector()
    card, fallbacks = ours.engine.card, ours.engine.fallbacks
    state = {"kernels": card.kernels, "fallbacks": fallbacks, "reproducible": card.reproducible}
    run.record("start", seconds=time.monotonic() - began, device=ours.device.name, **state)
    return ours


def _time(run: Run, model: Path, memory: int | None = _SMALL_CACHE, **options: Any) -> InProcess:
    ours = start(run, model, memory, **options)
    ceilings = record_ceilings(run, ours.device)
    record_speed(run, ours, model, ceilings, options.get("quantize"))
    return ours


def record_ceilings(run: Run, device: Device) -> Ceilings:
    ceilings = measure_ceilings(run.sized(device, rehearsal.small(device)))
    run.record("ceilings", GB_per_second=ceilings.bandwidth / 1e9, TFLOP_per_second=ceilings.arithmetic / 1e12)
    return ceilings


def require_kernels(ours: InProcess) -> None:
    """Last, since the figures are worth having even so."""
    if ours.engine.fallbacks:
        raise SystemExit(f"these fell back to the reference: {', '.join(ours.engine.fallbacks)}")


def llama(run: Run) -> None:
    require_kernels(_time(run, run.model(LLAMA)))


def int4(run: Run) -> None:
    require_kernels(_time(run, run.model(LLAMA), quantize="int4"))


def experts(run: Run) -> None:
    require_kernels(_time(run, run.model(QWEN_MOE, num_hidden_layers=_EXPERT_LAYERS)))


def defaults(run: Run) -> None:
    """With the default cache size: a long prompt, then enough prompts that every step evicts blocks."""
    ours = _time(run, run.model(LLAMA), None)
    kept_promise = compare_answers(run, ours) and ours.engine.card.reproducible
    limits, source = ours.engine.runner.stage.limits, PromptSource(ours.engine.card.vocab_size)
    long, each, capacity = run.sized(32_000, 200), run.sized(1024, 64), limits.blocks * limits.block_size
    run.record("long prompt", tokens=long, seconds=seconds(ours.run(Shape(1, 1, long, 1).traffic(source))))
    for name, count in (("filling the cache", capacity // each + 1), ("with a full cache", run.sized(64, 4))):
        rate = count * each / seconds(ours.run(Shape(count, 4, each, 1).traffic(source)))
        run.record(name, cache_tokens=capacity, prompt_tokens_per_second=rate)
    require_kernels(ours)
    if not kept_promise:
        raise SystemExit("answers depend on the load")


def without_invariance(run: Run) -> None:
    """What the same answers cost. Then what graphs for prompts gain, and how much of a step is the host's."""
    ours = _time(run, run.model(LLAMA), batch_invariant=False)
    rates = {(each["part"], each["what"]): each.get("tokens_per_second") for each in run.recorded()}
    for name in speed.WORKLOADS:
        if (usual := rates.get(("defaults", name))) and (own := rates.get((run.part, name))):
            run.record(f"cost of invariance in {name}", lost=1 - usual / own)

    def record_steps(what: str, streams: int, arrivals: bool) -> None:
        cpu, wall = host.step_seconds(ours, run.sized(streams, 1), 0, arrivals, run.sized(64, 2))
        run.record(what, step_ms=statistics.median(wall) * 1e3, host_ms=statistics.median(cpu) * 1e3)

    record_steps("256 streams", 256, arrivals=False)
    record_steps("32 streams and a prompt", 32, arrivals=True)
    stage = ours.engine.runner.stage
    stage.prompt_graphs = {}
    ours.engine.runner = StepRunner(stage)
    record_steps("the same without graphs for prompts", 32, arrivals=True)


def compare_answers(run: Run, ours: InProcess) -> bool:
    """Tokens and logprobs alone, cached, under loads and resumed. False if a promise of equal ones is broken."""
    draw, vocabulary, length = random.Random(0), range(ours.engine.card.vocab_size), run.sized(24, 4)
    prompts = [draw.choices(vocabulary, k=size) for size in run.sized((5, 130, 700, 5000), (5, 70))]

    def asked(salt: str) -> list[TokenRequest]:
        settings = (Sampling(max_tokens=length, temperature=index % 2, logprobs=3) for index in range(len(prompts)))
        return [TokenRequest(*pair, cache_salt=salt) for pair in zip(prompts, settings, strict=True)]

    def other() -> TokenRequest:
        prompt = draw.choices(vocabulary, k=draw.randint(1, run.sized(200, 20)))
        return TokenRequest(prompt, Sampling(max_tokens=draw.randint(length, 4 * length)))

    def answers(requests: Sequence[TokenRequest], others: int = 0) -> list[list[Any]]:
        for _ in range(others):
            ours.add(other())
        said = {ours.add(request): list[Any]() for request in requests}
        while (events := ours.engine.step()) is not None:
            for event in events:
                if event.error:
                    raise RuntimeError(event.error)
                if event.key in said:
                    said[event.key] += zip(event.token_ids, event.logprobs, strict=True)
        return list(said.values())

    alone = [answers([request])[0] for request in asked("alone")]
    settings = {"cached": answers(asked("alone"))}
    settings |= {f"beside {count}": answers(asked(str(count)), count) for count in run.sized((7, 60, 250), (3,))}
    # As after a failover: the first half of each answer is computed again, in one piece.
    halves = [[token for token, _ in said[: length // 2]] for said in alone]
    resumed = answers([replace(each, choices={0: half}) for each, half in zip(asked("resumed"), halves, strict=True)])
    settings["resumed"] = [said[: length // 2] + rest for said, rest in zip(alone, resumed, strict=True)]
    unequal = {name: sum(a != b for a, b in zip(alone, got, strict=True)) for name, got in settings.items()}
    run.record("answers", promised_equal=ours.engine.card.reproducible, requests=len(alone), unequal=unequal)
    return not (ours.engine.card.reproducible and any(unequal.values()))


def profile(run: Run) -> None:
    """Writes the kernels that take the most time in each workload, and records how much of it the GPU was busy."""
    ours = start(run, run.model(LLAMA))
    source, kinds = PromptSource(ours.engine.card.vocab_size), torch.profiler.supported_activities()
    for name, workload in workloads(run).items():
        shape = replace(workload.full, answer=min(workload.full.answer, 32))  # a profile of more takes long to read
        ours.run(shape.traffic(source))
        unprofiled = seconds(ours.run(shape.traffic(source)))
        with torch.profiler.profile(activities=kinds) as profiler:
            ours.run(shape.traffic(source))
        events, order = profiler.key_averages(), run.sized("self_device_time_total", "self_cpu_time_total")
        with (run.out / "profile.txt").open("a") as file:
            print(f"{name}: {shape}\n{events.table(sort_by=order, row_limit=30, max_name_column_width=70)}", file=file)
        kernels = (event for event in events if event.device_type.name == "CUDA")
        run.record(
            name, seconds=unprofiled, gpu_busy=sum(each.self_device_time_total for each in kernels) / 1e6 / unprofiled
        )
