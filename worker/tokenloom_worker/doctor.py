"""`tokenloom doctor`: checks this machine's kernels against the reference, and times them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tokenloom.config.worker import DoctorOptions
from tokenloom.errors import TokenloomError
from tokenloom_worker.ops.checks.cases import Case, Cases, Shape, common_codings
from tokenloom_worker.ops.checks.timing import measure_ceilings, seconds
from tokenloom_worker.ops.device import Capturable, Claim, Device
from tokenloom_worker.ops.interface import CacheKind
from tokenloom_worker.ops.registry import open_device, reference_of, resolve, traits_of

SMALL = Shape("SmolLM2-360M", heads=15, kv_heads=5, head_size=64, mlp=2560, vocabulary=49152, context=8192)
LARGE = Shape("Llama-3.1-8B", heads=32, kv_heads=8, head_size=128, mlp=14336, vocabulary=128256, context=32768)
NARROW_CACHES = (CacheKind(torch.int8), CacheKind(torch.int8, static=True), CacheKind(torch.float8_e4m3fn))
_ROW = "{:<12} {:<43} {:<7} {:>10} {:>8} {:>9} {:>14}"


def examine(options: DoctorOptions) -> None:
    claim = resolve(Claim(options.device, options.threads, batch_invariant=options.batch_invariant))
    shape = SMALL if claim.name.startswith("cpu") else LARGE
    dtype = torch.bfloat16 if options.dtype == "auto" else getattr(torch, options.dtype)
    probe = replace(shape.probe(dtype), codings=tuple(common_codings(traits_of(claim)).values()))
    device = open_device(claim, probe)
    ceilings = measure_ceilings(device)
    print(f"{device.name}; {device.kernels} kernels; torch {torch.__version__}")
    print(
        f"At best {ceilings.bandwidth / 1e9:,.1f} GB/s, and {ceilings.arithmetic / 1e9:,.0f} GFLOP/s in torch's matmul"
    )
    print(f"Sizes of {shape.name}, in {str(dtype).removeprefix('torch.')}\n")
    print(_ROW.format("op", "size", "check", "time (us)", "GB/s", "GFLOP/s", "reference (us)"))
    problems = _report(device, Cases(device, shape, probe))
    reproducible = device.check_weights().reproducible  # on the cases' own
    usual = traits_of(claim).cache_type(dtype, [shape.head_size])
    other_kinds = NARROW_CACHES if usual == dtype else (CacheKind(usual), *NARROW_CACHES)
    for kind in other_kinds:  # a device is opened, and checked, for one kind of cache
        latent = None if kind.dtype == torch.int16 else probe.latent  # a latent cache is never int16
        own = replace(probe, narrow_cache=kind, codings=(), max_lora_rank=0, experts=0, latent=latent)
        device = open_device(claim, own)
        problems += _report(device, Cases(device, shape, own).attention())
        reproducible &= device.reproducible
    print(
        f"\nThe same request {'always gets the same answer' if reproducible else 'may get another answer under load'}."
    )
    if options.batch_invariant and not reproducible and device.kernels != "reference" and not problems:
        problems.append("batch invariance")
    if problems:
        raise TokenloomError(f"these failed their checks: {', '.join(dict.fromkeys(problems))}")


def _report(device: Device, cases: Iterable[Case]) -> list[str]:
    """Prints a row for each case, and returns what failed."""
    problems = list(device.fallbacks)
    for case in cases:
        taken = _time(device, case, problems)
        calls = case.prepare(reference_of(device))
        on_reference = seconds(device, partial(_run, calls)) / len(calls)
        check = "FAILED" if case.op in device.fallbacks else "-" if device.kernels == "reference" else "ok"
        rates = (
            f"{case.nbytes / taken / 1e9:,.1f}",
            f"{case.operations / taken / 1e9:,.0f}" if case.operations else "",
        )
        print(
            _ROW.format(case.op, case.size, check, f"{taken * 1e6:,.1f}", *rates, f"{on_reference * 1e6:,.1f}"),
            flush=True,
        )
    return problems


def _time(device: Device, case: Case, problems: list[str]) -> float:
    """From a graph where the device has them, so that the host's share does not hide the kernel's."""
    calls = case.prepare(device.ops)
    run: Callable[[], Tensor] = partial(_run, calls)
    if device.capture and case.capturable and case.op not in device.fallbacks and "graph" not in problems:
        replays = device.capture([Capturable(lambda: None, run)])
        expected = run()
        if replays and torch.allclose(replays[0](), expected, rtol=0.05, atol=0.05):
            run = replays[0]
        else:
            problems.append("graph")
    return seconds(device, run) / len(calls)


def _run(calls: Sequence[Callable[[], Tensor]]) -> Tensor:
    for call in calls:
        result = call()
    return result
