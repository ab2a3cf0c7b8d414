"""Times work on a device, and measures what the device can do at best."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from tokenloom_worker.ops.device import Device

_SAMPLE = 0.05  # seconds


@dataclass(frozen=True)
class Ceilings:
    bandwidth: float  # bytes per second
    arithmetic: float  # floating-point operations per second


def seconds(device: Device, call: Callable[[], object]) -> float:
    """The best of three samples, after a warm-up. Launches overlap with the device's work, as in a step."""

    def sample(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        device.queue.wait()
        return (time.perf_counter() - start) / repeats

    sample(1)
    repeats = math.ceil(_SAMPLE / sample(1))
    return min(sample(repeats) for _ in range(3))


def measure_ceilings(device: Device) -> Ceilings:
    """Bandwidth is the better of a sum and a copy, far beyond any cache. Arithmetic is torch's best square matmul."""
    memory = torch.ones((2, min(device.free_memory() // 32, 1 << 29)), device=device.place)
    bandwidth = memory.nbytes / min(seconds(device, call) for call in (memory.sum, partial(memory[0].copy_, memory[1])))
    rates = []
    for size in (512, 1024, 2048, 4096, 8192):
        square = torch.randn(size, size, dtype=device.activation_dtype, device=device.place)
        taken = seconds(device, partial(torch.mm, square, square.T))
        rates.append(2 * size**3 / taken)
        if taken > _SAMPLE / 4:
            break
    return Ceilings(bandwidth, max(rates))
