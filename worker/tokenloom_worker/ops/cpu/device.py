"""Opens the CPU: picks the kernels, checks them, and says so when it must do without."""

import logging
import os
from dataclasses import replace
from functools import partial

import torch

from tokenloom.errors import StartupError
from tokenloom_worker.ops.checks.inputs import Inputs
from tokenloom_worker.ops.checks.probe import Probe, Sizes
from tokenloom_worker.ops.checks.trials import failing_ops
from tokenloom_worker.ops.codes import BFLOAT16, RUNS, SPAN, SPLIT, Packing, round_up
from tokenloom_worker.ops.cpu.limits import cpu_name, free_memory, usable_threads
from tokenloom_worker.ops.cpu.peak import peak_memory, peak_without_repeats
from tokenloom_worker.ops.device import Claim, Device, Traits
from tokenloom_worker.ops.interface import Ops
from tokenloom_worker.ops.reference.ops import ReferenceOps
from tokenloom_worker.ops.reference.queue import BlockingQueue

log = logging.getLogger(__name__)

KERNELS_VARIABLE = "TOKENLOOM_CPU_KERNELS"
_REFERENCE = "reference"
_RUNTIME = 300 << 20  # Python, torch's CPU build and gRPC


def cpu_traits(kernels: str | None = None) -> Traits:
    packing, kernels = Packing(), kernels or _choose_kernels()
    unit, x86 = kernels.startswith("amx"), kernels.startswith(("amx", "avx"))
    if kernels != _REFERENCE:
        from tokenloom_worker.ops.cpu import _native

        panel = _native.Machine(kernels, 1).panel_width
        packing = Packing(panel, panel // 2, 2, SPAN)
    return Traits(
        True,
        packing,
        (torch.int8, torch.int16) if x86 else (torch.int8,),
        _RUNTIME,
        batch_tokens=384,
        batch_size=64,
        logit_rows=64,
        for_bytes=SPLIT if unit else RUNS if x86 and "vnni" not in kernels else None,
        attends_in_words=kernels == "avx2",
    )


def open_cpu(claim: Claim, probe: Probe) -> Device:
    colocated = claim.colocated * claim.local_ranks
    threads = claim.threads or max(1, usable_threads() // colocated)
    torch.set_num_threads(threads)
    place = torch.device("cpu")
    ops: Ops = ReferenceOps(place, torch.float32)
    fallbacks: list[str] = []
    layout = "rows"
    kernels = _choose_kernels()
    if kernels != _REFERENCE:
        from tokenloom_worker.ops.cpu import _native
        from tokenloom_worker.ops.cpu.ops import PANEL_OPS, CpuOps
        from tokenloom_worker.ops.cpu.passes import unless_passed

        machine = _native.Machine(kernels, threads)
        whole_spans = all(each.heads * each.head_size % SPAN == 0 for each in probe.by_head_shape())
        rounds = probe.dtype.itemsize == 2 and not claim.floats and whole_spans
        rounds = rounds and torch.int16 in cpu_traits(kernels).fast_roundings
        sizes = Sizes(depth=round_up(Sizes.depth, SPAN)) if rounds else Sizes()
        tolerance = _tolerance(probe, rounds, machine.has_unit)
        inputs = Inputs(replace(probe, sizes=sizes), place, torch.float32)
        check = partial(failing_ops, CpuOps(machine, rounds=rounds), ops, inputs, tolerance)
        fallbacks = unless_passed(claim.records, (kernels, threads, rounds, inputs.probe), check)
        ops = tuned = CpuOps(machine, fallbacks, rounds)
        if not PANEL_OPS & {*fallbacks}:
            layout = f"panels of {machine.panel_width}{' 15-bit words' * tuned.holds_words(probe.dtype)}"
    log.info("computing on %d CPU threads with the %s kernels", threads, kernels)
    free = partial(free_memory, colocated, sharers=claim.colocated)
    return Device(
        **vars(cpu_traits(_REFERENCE if layout == "rows" else kernels)),
        ops=ops,
        queue=BlockingQueue(place),
        capture=None,
        name=f"{threads} threads of {cpu_name()}",
        place=place,
        activation_dtype=torch.float32,
        kernels=kernels,
        layout=layout,
        reproducible=kernels != _REFERENCE and not fallbacks,
        fallbacks=fallbacks,
        free_memory=free,
        host_memory=free,
        peak_memory=peak_memory if kernels == _REFERENCE else partial(peak_without_repeats, machine.skip_repeats),
        idle=lambda: machine.idle() if kernels != _REFERENCE else None,
    )


def _tolerance(probe: Probe, rounds: bool, has_unit: bool) -> float:
    """How far a right kernel may be from its reference op, by the coarsest rounding that any of them does."""
    on_unit = rounds and has_unit and (probe.dtype == torch.bfloat16 or probe.cache.dtype.itemsize == 1)
    if on_unit or any(coding.rounding == BFLOAT16 for coding in probe.codings):
        return 1e-2
    return 2e-3 if probe.cache.dtype == torch.int16 else 1e-3 if rounds else 1e-4


def _choose_kernels() -> str:
    wanted = os.environ.get(KERNELS_VARIABLE)
    try:
        from tokenloom_worker.ops.cpu._native import instruction_sets

        choices = [*instruction_sets(), _REFERENCE]
    except ImportError as error:
        choices = [_REFERENCE]
        log.warning(
            "this installation has no compiled CPU kernels (%s), so it runs on the slow reference ops; "
            "install a C++ compiler and the Python headers, then reinstall tokenloom with --no-cache-dir",
            error,
        )
    if wanted and wanted not in choices:
        raise StartupError(f"{KERNELS_VARIABLE} is {wanted!r}, but this CPU and build offer {', '.join(choices)}")
    return wanted or choices[0]
