"""Measures one row of the table: a model, a width and a workload."""

import itertools
import statistics
from dataclasses import replace

from benchmarks.engines import hosted, ik_llama_cpp_peer, llama_cpp_peer, ours, vllm_setups
from benchmarks.harness.ceilings import costs_of, measure_ceilings
from benchmarks.harness.comparison import Comparison, Trials
from benchmarks.harness.interface import OURS, Demands, Setup
from benchmarks.harness.results import Row
from benchmarks.harness.workloads import DECODE_RATE, LOOKUP_COSTS, WORKLOADS, Workload
from benchmarks.suites.peers.checks import CHECKS, Context
from benchmarks.suites.peers.sweep import SHAPE, sweep

PEERS = {"llama.cpp": llama_cpp_peer.setups, "ik_llama.cpp": ik_llama_cpp_peer.setups, "vLLM": vllm_setups.setups}
PEERS |= hosted.PEERS
ROWS = (*WORKLOADS, "sweep", *LOOKUP_COSTS, *CHECKS)
_SMALL_STEP = 32  # tokens; the least that llama.cpp takes
SHORT_CONTEXT = 128


def setups(context: Context, workload: str) -> list[Setup]:
    """The peers' for a workload. Asking for them builds and converts what they need."""
    if workload not in WORKLOADS:
        return []
    return [setup for peer in context.peers for setup in PEERS[peer](context.subject, WORKLOADS[workload].full.demands)]


def measure(row: Row, context: Context, trials: Trials) -> Row:
    """With no repeats, only the trials run."""
    if row.workload in CHECKS:
        return replace(row, entries=CHECKS[row.workload](context)) if context.repeats else row
    plan = (WORKLOADS | LOOKUP_COSTS | {"sweep": WORKLOADS["mixed"]})[row.workload].scaled(context.scale)
    comparison = Comparison(plan, context.source, context.engines, trials, f"{row.machine}; {row.model}; {row.format}")
    if row.workload == "sweep":
        return _sweep(row, context, comparison)
    subject, peers = context.subject, []
    if row.workload in WORKLOADS:
        peers = comparison.choose(_candidates(context, WORKLOADS[row.workload].full.demands, comparison))
    if not context.repeats:
        return row
    own = [ours.setup(subject)]
    if plan.full.demands.copies or row.workload in LOOKUP_COSTS:
        own.append(ours.setup(subject, speculate=True))
    bounded = row.workload in WORKLOADS and plan.full.prompt and not plan.full.prefixes
    before = measure_ceilings(subject, plan.full.traffic(context.source)) if bounded else {}
    row = replace(row, entries=comparison.run(own, peers, context.repeats), left_out=comparison.left_out)
    if row.workload in WORKLOADS:
        absent = (peer for peer in PEERS if peer not in row.entries and peer not in row.left_out)
        row.left_out |= {
            peer: "lacks this width or workload" if peer in context.peers else "not run" for peer in absent
        }
    if bounded:  # twice, since a slow moment would flatter every share
        after = measure_ceilings(subject, plan.full.traffic(context.source))
        row.ceilings = {name: max(value, after[name]) for name, value in before.items()}
    if row.workload == "long":
        _add_growth(row, context, plan, own[0])
    return row


def _candidates(context: Context, demands: Demands, comparison: Comparison) -> list[Setup]:
    candidates: list[Setup] = []
    for peer in context.peers:
        try:
            candidates += PEERS[peer](context.subject, demands)
        except (RuntimeError, OSError) as error:  # it does not install here, or does not convert this model
            comparison.fail(peer, error)
    return candidates


def _sweep(row: Row, context: Context, comparison: Comparison) -> Row:
    """Each peer runs with small steps, which keep its streams smooth, and with its usual ones."""
    shape, peers = SHAPE.scaled(context.scale), []
    for peer, step_tokens in itertools.product(context.peers, (_SMALL_STEP, None)):
        demands = replace(shape.demands, arrives=True, step_tokens=step_tokens)
        peers += comparison.choose(_candidates(replace(context, peers=(peer,)), demands, comparison))
    if not context.repeats:
        return row
    entries = sweep(shape, [ours.setup(context.subject), *peers], context.engines, context.source)
    return replace(row, entries=entries, left_out=comparison.left_out)


def _add_growth(row: Row, context: Context, plan: Workload, setup: Setup) -> None:
    """How many times as much a token costs as at a short context, in time and in bytes read."""
    long, short = plan.full, replace(plan.full, prompt=min(SHORT_CONTEXT, plan.full.prompt))
    traffics = (short.traffic(context.source) for _ in range(context.repeats))
    rate = statistics.median(plan.read(short, each, context.engines.run(setup, each))[DECODE_RATE] for each in traffics)
    many, few = (
        costs_of(context.subject).step_bytes(it.requests * (it.prompt + it.answer // 2)) for it in (long, short)
    )
    entry = row.entries[OURS]
    entry.add({"time growth": rate / entry.median(DECODE_RATE), "bytes growth": many / few})
