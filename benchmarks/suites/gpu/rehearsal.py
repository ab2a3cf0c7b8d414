"""Makes what has no size option small, so that a rehearsal takes seconds."""

import importlib
import os
from dataclasses import replace
from unittest import mock

import torch

from benchmarks.harness import comparison
from tokenloom_worker import doctor
from tokenloom_worker.ops.checks import timing
from tokenloom_worker.ops.checks.cases import Shape
from tokenloom_worker.ops.device import Device


def shrink() -> None:
    """For the rest of this process, and those that it forks."""
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_WAIT_POLICY": "passive"}
    open_device = vars(doctor)["open_device"]
    for module, name, value in (
        (comparison, "_SETTLE", 0),
        (timing, "_SAMPLE", 1e-9),
        (doctor, "SMALL", Shape("a toy", 2, 1, 16, 48, 100, context=300, uncached=1)),
        (doctor, "NARROW_CACHES", doctor.NARROW_CACHES[:1]),
        (doctor, "open_device", lambda *arguments: small(open_device(*arguments))),
    ):
        mock.patch.object(module, name, value).start()
    _forbid_forks_after_cuda()


def _forbid_forks_after_cuda() -> None:
    """Once a process has asked for the GPU, its forks cannot use it. On a CPU nothing else would show that."""
    asked, fork = mock.patch.object(torch.cuda, "is_available", return_value=False).start(), os.fork

    def checked_fork() -> int:
        if asked.called:
            raise RuntimeError("this process has asked for the GPU, and so must not fork")
        return fork()

    mock.patch.object(os, "fork", checked_fork).start()


def small(device: Device) -> Device:
    return replace(device, batch_size=2, batch_tokens=5, free_memory=lambda fraction=1.0: 1 << 20)


def simulate_gpu() -> None:
    """From here on, the tests' simulated GPU is what opens, and its kernels run under Triton's interpreter."""
    import pytest

    from tokenloom_worker.ops import registry
    from tokenloom_worker.ops.cuda.device import tune_cuda

    simulation, patch = importlib.import_module("tests.support.simulated_gpu"), pytest.MonkeyPatch()
    simulation.mend_interpreter(patch)
    simulation.simulate_gpu(patch)
    patch.setattr(
        registry,
        "open_device",
        lambda claim, probe: small(tune_cuda(registry.accelerator(torch.device("cpu"), probe.dtype, 1), claim, probe)),
    )
