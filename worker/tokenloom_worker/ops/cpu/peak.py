"""How far this process's resident memory rises while it does something."""

import gc
import threading
from collections.abc import Callable

from tokenloom_worker.ops.cpu.limits import resident_memory

_INTERVAL = 0.002  # seconds


def peak_memory(work: Callable[[], None]) -> int:
    """By sampling: the kernel's high-water mark is that of loading, and resetting it would hide that from operators."""
    before = peak = resident_memory()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(_INTERVAL):
            peak = max(peak, resident_memory())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    peak = max(peak, resident_memory())
    gc.collect()
    return peak - before


def peak_without_repeats(skip_repeats: Callable[[bool], None], work: Callable[[], None]) -> int:
    """Layers take turns in the same buffers, so the kernels may skip most matmuls. That spoils `work`'s results."""
    skip_repeats(True)
    try:
        return peak_memory(work)
    finally:
        skip_repeats(False)
