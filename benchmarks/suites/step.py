"""Where the time of a CPU step goes, op by op."""

import argparse
import itertools
import random
import re
import statistics
import time
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom.config.engine import EngineOptions
from tokenloom.config.flags import add_flags, integer, option, read_flags
from tokenloom.errors import StartupError, TokenloomError
from tokenloom.protocol.tokens import Sampling
from tokenloom_worker.kv_cache.states import StateSlots
from tokenloom_worker.ops.cpu.ops import CpuOps
from tokenloom_worker.runner.runner import Runner
from tokenloom_worker.scheduling.plan import SamplingMetadata, Slice, StepPlan
from tokenloom_worker.startup.engine import start_engine

_ROW = "{:<28} {:>6} {:>10} {:>6} {:>7} {:>8}"


class Shape(NamedTuple):
    sequences: int
    tokens: int  # of each, in this step
    cached: int  # of each, before it


def _shape(text: str) -> Shape:
    if not (found := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)\+(\d+)", text)):
        raise ValueError("expected sequences x new tokens + cached tokens, such as 32x1+128")
    return Shape(*map(int, found.groups()))


@dataclass(frozen=True)
class ProfileOptions:
    step: tuple[Shape, ...] = option(
        (Shape(1, 1, 192), Shape(32, 1, 192), Shape(1, 384, 320)), "Sequences x new tokens + cached.", _shape, "SxT+C"
    )
    repeats: int = option(9, "Of each step. An op's time is its median.", integer(1), "N")


def _plan(runner: Runner, shape: Shape) -> StepPlan:
    limits, vocabulary = runner.stage.limits, runner.stage.decoder.spec.vocab_size
    end = shape.cached + shape.tokens
    groups, length = len(limits.groups), -(-end // limits.block_size)
    each = groups * length
    for needed, most, flag in (
        (shape.sequences, limits.max_batch_size, "--max-batch-size"),
        (shape.sequences * shape.tokens, limits.max_batch_tokens, "--max-batch-tokens"),
        (end, limits.max_model_len, "--max-model-len"),
        (shape.sequences * each, limits.blocks, "--kv-cache-memory"),
    ):
        if needed > most:
            raise StartupError(f"{shape} needs a larger {flag}")
    for stored in runner.stage.memory.by_block:  # untouched memory is one page of zeros, which is always in the cache
        stored[: shape.sequences * each].fill_(1)
    for stored in runner.stage.memory.by_slot:
        stored[: shape.sequences].fill_(1)
    draw, tokens = SamplingMetadata(Sampling(max_tokens=1, temperature=0), 0, end, end), range(vocabulary)
    blocks = [range(index, each * shape.sequences, shape.sequences) for index in range(shape.sequences)]
    tables = [[array("i", own[group::groups]) for group in range(groups)] for own in blocks]
    states = (StateSlots(slot, ((shape.tokens - 1, slot),)) for slot in range(shape.sequences))
    slices = (Slice(shape.cached, random.choices(tokens, k=shape.tokens), own, draw) for own in tables)
    return StepPlan(0, [piece._replace(state=state) for piece, state in zip(slices, states, strict=True)])


def _profile(runner: Runner, ops: CpuOps, shape: Shape, options: ProfileOptions) -> None:
    plan, runs = _plan(runner, shape), []
    runner.start(plan)()
    ops.machine.time_stages(True)
    for _ in range(options.repeats):
        start = time.perf_counter()
        runner.start(plan)()
        whole = time.perf_counter() - start
        stages = ops.machine.time_stages(True)
        runs.append([*stages, ("outside the kernels", whole - sum(stage[1] for stage in stages), 0.0, 0.0)])
    ops.machine.time_stages(False)

    by_name: defaultdict[str, list[Sequence[float]]] = defaultdict(list)
    for repeats in zip(*runs, strict=True):
        (name, _, *cost), times = repeats[0], [each[1] for each in repeats]
        by_name[name].append((statistics.median(times), *cost))
    by_name["step"] = [*itertools.chain(*by_name.values())]
    totals = {name: [sum(column) for column in zip(*calls, strict=True)] for name, calls in by_name.items()}
    print("\n" + _ROW.format("{}x{}+{}".format(*shape), "calls", "time (us)", "share", "GB/s", "GFLOP/s"))
    for name, (seconds, *cost) in sorted(totals.items(), key=lambda item: -item[1][0]):
        rates = (f"{amount / seconds / 1e9:.1f}" if amount else "" for amount in cost)
        share = f"{seconds / totals['step'][0]:.0%}"
        print(_ROW.format(name, len(by_name[name]), f"{seconds * 1e6:,.0f}", share, *rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_flags(parser, ProfileOptions, EngineOptions)
    given = parser.parse_args()
    try:
        options, runner = read_flags(ProfileOptions, given), start_engine(read_flags(EngineOptions, given)).runner
        if not isinstance(ops := runner.stage.device.ops, CpuOps):
            raise StartupError("only the compiled CPU kernels can be timed; on a GPU, use `tokenloom doctor`")
        for shape in options.step:
            _profile(runner, ops, shape, options)
    except TokenloomError as error:
        parser.exit(1, f"{error}\n")
