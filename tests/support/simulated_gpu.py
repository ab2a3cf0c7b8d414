"""Stands in for torch.cuda, so that the whole CUDA back end runs on another torch device.

On the CPU the kernels run under Triton's interpreter. A graph replays the calls that it saw, with the tensors and
numbers that they had then, as a real one does.
"""

import contextlib
import functools
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tokenloom_worker.ops import registry
from tokenloom_worker.ops.cuda.device import tune_cuda


class Marker:
    """An event or a stream. Work is done when its call returns."""

    def __init__(self, blocking=False):
        self.record = self.wait = self.synchronize = lambda: None


class Graph(TorchDispatchMode):
    capturing = None
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []
        self.tensors = []

    def capture_begin(self, pool, capture_error_mode):
        Graph.capturing = self.__enter__()

    def capture_end(self):
        Graph.capturing = None
        self.__exit__(None, None, None)

    def replay(self):
        Graph.replays += 1
        for call in self.calls:
            call()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        call = functools.partial(function, *args, **kwargs or {})
        if function.is_view or "empty" in function.__name__ or "_unsafe_view" in function.__name__:
            result = call()
        elif function._schema.is_mutable:
            result = args[0]
            self.calls.append(call)
        else:  # nothing is computed during a capture
            outline = tree_map_only(torch.Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), args)
            place = next((leaf.device for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)), None)
            result = function(*outline, **kwargs or {})
            result = torch.empty_like(result, device=place)
            self.calls.append(lambda: result.copy_(call()))
        self.tensors += [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        return result


def capturable(function):
    """For launches and collectives, which do not reach a graph through torch's dispatcher."""

    def wrapper(*args, **kwargs):
        if not Graph.capturing:
            return function(*args, **kwargs)
        Graph.capturing.calls.append(functools.partial(function, *args, **kwargs))
        Graph.capturing.tensors += [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        return None

    return wrapper


def mend_interpreter(patch):
    from tests.support import interpreter  # it needs Triton

    interpreter.mend(patch, capturable)


def scaled_mm(a, b, scale_a, scale_b, out_dtype, real=torch._scaled_mm):
    """A CPU has none with a scale for each row. On meta tensors, torch holds the arguments to a GPU's rules."""
    if a.is_meta:
        return real(a, b, scale_a, scale_b, out_dtype=out_dtype)
    return (a.double() @ b.double() * scale_a * scale_b).to(out_dtype)


def report_memory(patch, free=80 << 30, total=80 << 30, reserved=0, peak=0):
    patch.setattr(torch.accelerator, "get_memory_info", lambda _: (free, total))
    patch.setattr(torch.accelerator, "memory_reserved", lambda _: reserved)
    patch.setattr(torch.accelerator, "max_memory_reserved", lambda _: reserved + peak)
    for name in ("empty_cache", "reset_peak_memory_stats"):
        patch.setattr(torch.accelerator, name, lambda *_: None)


def skip_largest_step(patch):
    """A simulated device would take hours over it."""
    for module in ("startup.stage", "memory.profiler"):
        patch.setattr(f"tokenloom_worker.{module}.run_largest_step", lambda _: None)


def failing(*names):
    """In place of `failing_ops`."""
    return lambda *given: [name for name in names if given[-1] is None or name in given[-1]]


def skip_checks(patch):
    """The start-up checks take the interpreter seconds, and mean nothing without values."""
    patch.setattr("tokenloom_worker.ops.cuda.device.failing_ops", lambda *_: [])
    patch.setattr("tokenloom_worker.ops.cuda.device.ignores_batch", lambda *_: True)
    patch.setattr("tokenloom_worker.ops.cuda.matmuls.Matmuls.check", lambda *_: (set(), True))
    patch.setattr("tokenloom_worker.ops.checks.witness._WATCHED", {})
    patch.setattr("tokenloom_worker.runner.stage.Stage.replays_rightly", lambda _: True)


def stub_launches(patch, launch=lambda *arguments, **options: None):
    from triton.runtime.jit import KernelInterface

    patch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: capturable(launch))
    skip_checks(patch)


def simulate_gpu(patch, place="cpu", capability=90):
    """From here on, `--device cuda` opens the simulation."""
    chip = SimpleNamespace(name="Simulated GPU", major=capability // 10, minor=capability % 10, multi_processor_count=1)
    empty, open_device = torch.empty, registry.open_device
    for name in ("set_device", "synchronize", "empty_cache", "graph_pool_handle", "set_sync_debug_mode"):
        patch.setattr(torch.cuda, name, lambda *_: None)
    patch.setattr(torch.cuda, "current_device", lambda: 0)
    patch.setattr(torch.cuda, "get_device_properties", lambda _: chip)
    patch.setattr(torch.cuda, "Event", Marker)
    patch.setattr(torch.cuda, "Stream", Marker)
    patch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    patch.setattr(torch.cuda, "CUDAGraph", Graph)
    patch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *_: None, raising=False)
    patch.setattr(torch, "empty", lambda *shape, pin_memory=False, **options: empty(*shape, **options))
    patch.setattr("tokenloom_worker.ops.cuda.graphs.Graphs._warm_up", lambda *_: None)  # nothing here needs it
    patch.setattr("tokenloom_worker.ops.cuda.device._forbid_split_sums", lambda: None)
    patch.setattr("tokenloom_worker.ops.cuda.matmuls._TRAFFIC", 1)
    patch.setattr(torch, "_scaled_mm", scaled_mm)
    report_memory(patch)
    skip_largest_step(patch)
    patch.setattr(dist, "all_reduce", capturable(dist.all_reduce))

    def open_simulation(claim, probe):
        if not claim.name.startswith("cuda"):
            return open_device(claim, probe)
        return tune_cuda(registry.accelerator(torch.device(place), probe.dtype, claim.colocated), claim, probe)

    for module in ("startup.stage", "doctor"):
        patch.setattr(f"tokenloom_worker.{module}.open_device", open_simulation)
