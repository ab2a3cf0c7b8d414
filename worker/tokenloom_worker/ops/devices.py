"""Turns `--device` into a `Device`."""

import logging

import torch

from tokenloom.errors import StartupError
from tokenloom_worker.ops.check import Probe
from tokenloom_worker.ops.cpu.device import open_cpu
from tokenloom_worker.ops.interface import Device
from tokenloom_worker.ops.reference.ops import ReferenceOps

log = logging.getLogger(__name__)


def open_device(name: str, threads: int | None, colocated: int, probe: Probe) -> Device:
    """`colocated` workers, this one among them, share the device."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.partition(":")[0] == "cpu":
        return open_cpu(threads, colocated, probe)
    try:
        place = torch.zeros(1, device=name).device
        torch.accelerator.get_memory_info(place)
    except Exception as error:  # torch has no one type for this
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise StartupError(f"--device {name} cannot be used ({reason}); try --device cpu") from None
    log.info("computing on %s with the reference ops", place)
    return accelerator(place, probe.dtype, colocated)


def accelerator(place: torch.device, dtype: torch.dtype, colocated: int) -> Device:
    def free_memory() -> int:
        free, total = torch.accelerator.get_memory_info(place)
        return int(min(free, total // colocated - torch.accelerator.memory_reserved(place)))

    return Device(
        ops=ReferenceOps(place, dtype),
        place=place,
        activation_dtype=dtype,
        kernels="reference",
        reproducible=False,
        fallbacks=(),
        batch_tokens=4096,
        batch_size=256,
        free_memory=free_memory,
        default_cache_memory=lambda _: free_memory() * 3 // 4,  # the rest is for activations
    )
