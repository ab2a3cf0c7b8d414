"""This CPU's measured bandwidth and arithmetic rate, and the most that they allow a workload."""

import hashlib
import json
import os
from pathlib import Path

from benchmarks.harness.costs import Costs
from benchmarks.harness.files import made, run
from benchmarks.harness.interface import Subject, Traffic
from benchmarks.harness.workloads import Figures
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import describe
from tokenloom_worker.ops.checks.timing import Ceilings
from tokenloom_worker.ops.cpu.limits import cpu_name

_SOURCE = Path(__file__).with_suffix(".cpp")


def costs_of(subject: Subject) -> Costs:
    spec, _ = describe(Config(json.loads((subject.folder / "config.json").read_text())))
    return Costs(spec, 2, subject.format)


def measure_ceilings(subject: Subject, traffic: Traffic) -> Figures:
    """The machine's two rates, and the ceiling of each figure."""
    build = (os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-pthread")
    name = hashlib.sha256(_SOURCE.read_bytes() + cpu_name().encode()).hexdigest()[:12]
    program = made(subject.cache / f"ceilings-{name}", lambda out: run(*build, _SOURCE, "-o", out))
    costs = costs_of(subject)
    bandwidth, halves, eights, fours = map(float, run(program, subject.threads, int(costs.step_bytes(0))).split())
    arithmetic = {"int8": eights, "Q8_0": eights, "int4": fours, "Q4_K_M": fours}.get(subject.format, halves)
    rates = costs.best_rates(traffic, Ceilings(bandwidth, arithmetic), halves)
    return {"bandwidth": bandwidth, "arithmetic": arithmetic, **rates}
