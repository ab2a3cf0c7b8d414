"""Turns `--device` into a `Device`."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from tokenloom.errors import StartupError
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.codes import Packing
from tokenloom_worker.ops.cpu import limits
from tokenloom_worker.ops.cpu.device import cpu_traits, open_cpu
from tokenloom_worker.ops.cuda.device import cuda_traits, tune_cuda
from tokenloom_worker.ops.device import Claim, Device, Traits
from tokenloom_worker.ops.interface import Ops
from tokenloom_worker.ops.reference.ops import ReferenceOps
from tokenloom_worker.ops.reference.queue import BlockingQueue

log = logging.getLogger(__name__)

_PLAIN = Traits(
    on_host=False,
    packing=Packing(),
    fast_roundings=(),
    runtime_bytes=1 << 30,  # the driver's and the libraries', which torch does not count
    batch_tokens=4096,
    batch_size=256,
    logit_rows=256,
)


def resolve(claim: Claim) -> Claim:
    """Settles `auto`."""
    return replace(claim, name="cuda" if torch.cuda.is_available() else "cpu") if claim.name == "auto" else claim


def default_dtype(claim: Claim, stored: torch.dtype) -> torch.dtype:
    """The checkpoint's, but a GPU gets the 16-bit type that its tensor cores have."""
    name = resolve(claim).name
    if not name.startswith("cuda") or stored == torch.float16:
        return stored
    try:
        return torch.bfloat16 if torch.cuda.get_device_properties(name).major >= 8 else torch.float16
    except (AssertionError, RuntimeError):  # it is absent, which matters only to those who open it
        return torch.bfloat16


def traits_of(claim: Claim) -> Traits:
    """The device need not be there."""
    kind = resolve(claim).name.partition(":")[0]
    return cpu_traits() if kind == "cpu" else cuda_traits(_PLAIN) if kind == "cuda" else _PLAIN


def host_ops() -> Ops:
    """For work beside the steps, on any thread."""
    return ReferenceOps(torch.device("cpu"), torch.float32)


def memory_sizes(name: str) -> tuple[int, int]:
    """Of the device, or 0 if there is none, and of the host."""
    try:
        return torch.accelerator.get_memory_info(torch.device(name))[1], limits.total_memory()
    except Exception:  # torch has no one type for this
        return 0, limits.total_memory()


def open_device(claim: Claim, probe: Probe) -> Device:
    """The ranks on a machine share its CPU, or take consecutive devices from the named one on."""
    claim = resolve(claim)
    kind, _, first = claim.name.partition(":")
    if kind == "cpu":
        return open_cpu(claim, probe)
    wanted = f"{kind}:{int(first or 0) + claim.local_rank}" if claim.local_ranks > 1 else claim.name
    try:
        place = torch.zeros(1, device=wanted).device
        torch.accelerator.get_memory_info(place)
    except Exception as error:  # torch has no one type for this
        reason = str(error).partition("\n")[0].partition(". ")[0]
        advice = f"{claim.local_ranks} ranks on this machine need one each" if claim.local_rank else "try --device cpu"
        raise StartupError(f"--device {wanted} cannot be used ({reason}); {advice}") from None
    device = accelerator(place, probe.dtype, claim.colocated, claim.local_ranks)
    if kind == "cuda":
        device = tune_cuda(device, claim, probe)
    log.info("computing on %s with the %s kernels", device.name, device.kernels)
    return device


def reference_of(device: Device) -> Ops:
    return ReferenceOps(device.place, device.activation_dtype)


def accelerator(place: torch.device, dtype: torch.dtype, colocated: int, local_ranks: int = 1) -> Device:
    """Any torch device, on the reference ops."""

    def free_memory(fraction: float = 1.0) -> int:
        # Never from what the device has lost since the start, which another worker may have taken.
        torch.accelerator.empty_cache()
        free, total = torch.accelerator.get_memory_info(place)
        own = torch.accelerator.memory_reserved(place) + _PLAIN.runtime_bytes
        return max(0, int(min((1 - limits.MARGIN) * free, fraction * total / colocated - own)))

    def peak_memory(work: Callable[[], None]) -> int:
        torch.accelerator.reset_peak_memory_stats(place)
        before = torch.accelerator.memory_reserved(place)
        work()
        peak = torch.accelerator.max_memory_reserved(place)
        gc.collect()
        torch.accelerator.empty_cache()
        return peak - before

    return Device(
        **vars(_PLAIN),
        ops=ReferenceOps(place, dtype),
        queue=BlockingQueue(place),
        capture=None,
        name=str(place),
        place=place,
        activation_dtype=dtype,
        kernels="reference",
        layout="rows",
        reproducible=False,
        fallbacks=(),
        free_memory=free_memory,
        host_memory=partial(limits.free_memory, colocated * local_ranks),
        peak_memory=peak_memory,
    )
