"""Captures functions as CUDA graphs, so that a step costs the host one launch."""

import contextlib
import gc
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom_worker.ops.device import Capturable, Queue, Replay

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    result: Tensor

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.result


class Graphs:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._failed: list[torch.cuda.CUDAGraph] = []  # torch's allocators may still point at these

    def capture(self, functions: Sequence[Capturable]) -> list[Replay]:
        """As `Device.capture`. The graphs share one pool of memory."""
        self._queue.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._warm_up(functions)
            pool, graph = torch.cuda.graph_pool_handle(), None
            replays: list[Replay] = []
            try:
                for function in functions:
                    graph = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's watchdog polls meanwhile
                    try:
                        with _undisturbed():
                            result = function.run()
                    finally:
                        graph.capture_end()
                    replays.append(_Captured(graph, result))
            except Exception as error:
                log.error(
                    "capturing a CUDA graph failed, so steps run eagerly and slower: %s", error.__context__ or error
                )
                self._failed += [graph] if graph else []
                self._tidy(pool)
                replays = []
        self._queue.wait()
        return replays

    def _warm_up(self, functions: Sequence[Capturable]) -> None:
        """Compilers, cuBLAS and NCCL set themselves up on first use, which a capture does not allow.

        All of this comes first, so that a rank whose capture fails leaves no other waiting for it.
        """
        for function in functions:
            function.prepare()
            function.run()
        self._queue.wait()
        gc.collect()
        torch.cuda.empty_cache()

    def _tidy(self, pool: Any) -> None:
        """A capture that CUDA broke off leaves torch's allocator and random numbers as if it went on."""
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # that it is empty
            self._failed.append(empty := torch.cuda.CUDAGraph())
            empty.capture_begin(torch.cuda.graph_pool_handle(), capture_error_mode="thread_local")
            empty.capture_end()


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps off what would break a capture: a wait for the GPU, which then raises, and collecting an older graph."""
    collecting = gc.isenabled()
    gc.disable()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
        if collecting:
            gc.enable()
