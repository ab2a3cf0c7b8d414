"""Converts several matrices at once. Checksums, page faults and the search for scales each use one core."""

import contextlib
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool
from typing import Any

import torch

_MOST_THREADS = 8  # each holds one matrix's temporary copies


@contextlib.contextmanager
def conversion_threads(on_host: bool) -> Iterator[Callable[..., Iterator[Any]]]:
    """Gives a `map`. A GPU's weights stay on the calling thread, since only that has chosen its device."""
    cores = torch.get_num_threads()
    if (threads := min(cores, _MOST_THREADS)) == 1 or not on_host:
        yield map
        return
    pool = ThreadPool(threads, torch.set_num_threads, (cores // threads,))
    try:
        yield pool.imap
    finally:
        pool.terminate()
        pool.join()
        torch.set_num_threads(cores)
