"""Stands in for torch.cuda, so that the whole CUDA back end runs on another torch device.

On the CPU the kernels run under Triton's interpreter. A graph replays the calls that it saw, with the tensors and
numbers that they had then, as a real one does.
"""

import contextlib
import functools
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.inline_ptx import run_inline_ptx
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
    from triton.runtime import interpreter

    patch_tensor, patch_language, patched = interpreter._patch_lang_tensor, interpreter._patch_lang, set()

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # its own fails on numpy 2.5

    def once_per_launch(function):  # it patches the language again for each call of a function, in milliseconds
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)
        return None

    def launch(*args, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    def matmul(a, b, dtype):  # on some CPUs, BLAS sums a row in an order that depends on its place
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)

    run = interpreter.InterpretedFunction.run
    patch.setattr(interpreter, "np", SimpleNamespace(**vars(np) | {"matmul": matmul}))
    patch.setattr(interpreter, "_patch_lang_tensor", with_index)
    patch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", run_inline_ptx)
    patch.setattr(interpreter, "_patch_lang", once_per_launch)
    patch.setattr(interpreter.InterpretedFunction, "run", capturable(launch))
    _hasten_interpreter(patch)


def _hasten_interpreter(patch):
    """Most of its time goes into results that it drops, or that it works out again for every value."""
    from triton.language import core
    from triton.runtime import interpreter

    numpy_type, tuple_type, known = interpreter._get_np_dtype, core._type_for_tuple_values, {}

    def once(key, function, *arguments):
        return known[key] if key in known else known.setdefault(key, function(*arguments))

    def shape_type(values, fields=None):
        sizes = tuple(each.value if type(each) is core.constexpr else each for each in values)
        if fields or any(type(size) is not int for size in sizes):
            return tuple_type(values, fields)
        return once(sizes, tuple_type, values)

    # Outside debug mode, its checks for overflow are computed and never looked at.
    patch.setattr(interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))
    patch.setattr(interpreter, "_get_np_dtype", lambda kind: once(kind.scalar.name, numpy_type, kind))
    patch.setattr(core, "_type_for_tuple_values", shape_type)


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
    report_memory(patch)
    skip_largest_step(patch)
    patch.setattr(dist, "all_reduce", capturable(dist.all_reduce))

    def open_simulation(claim, probe):
        if not claim.name.startswith("cuda"):
            return open_device(claim, probe)
        return tune_cuda(registry.accelerator(torch.device(place), probe.dtype, claim.colocated), claim, probe)

    for module in ("startup.stage", "doctor"):
        patch.setattr(f"tokenloom_worker.{module}.open_device", open_simulation)
