"""Opens a GPU: picks the kernels, checks them, and says so when it must do without."""

import importlib.util
import logging
import os
from dataclasses import replace

import torch

from tokenloom.errors import StartupError
from tokenloom_worker.ops.check import LONGEST, Inputs, failing_ops, ignores_batch
from tokenloom_worker.ops.codes import Packing
from tokenloom_worker.ops.cuda.graphs import Graphs
from tokenloom_worker.ops.cuda.queue import CudaQueue
from tokenloom_worker.ops.interface import Claim, Device, DeviceLostError, Probe, Traits

log = logging.getLogger(__name__)

KERNELS_VARIABLE = "TOKENLOOM_CUDA_KERNELS"
# Twins round each intermediate result to the activations' type, and the kernels only their last.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_PACKING = Packing(outputs=16)


def cuda_traits(plain: Traits) -> Traits:
    """Those that `tune_cuda` would give. On a machine with no GPU, those of a recent one."""
    if torch.cuda.is_available() and _obstacle(torch.cuda.get_device_properties(0).major):
        return plain
    return replace(plain, packing=_PACKING)


def tune_cuda(plain: Device, claim: Claim, probe: Probe) -> Device:
    """`plain` is the same GPU on the reference ops. Only the calling thread may use the result."""
    torch.cuda.set_device(plain.place)
    chip, queue = torch.cuda.get_device_properties(plain.place), CudaQueue(plain.place)
    plain = replace(plain, queue=queue, name=f"{chip.name} ({plain.place})")
    if obstacle := _obstacle(chip.major):
        if claim.batch_invariant:
            raise StartupError(f"--batch-invariant needs the Triton kernels, but {obstacle}")
        log.warning("%s, so this worker runs on the slow reference ops", obstacle)
        return plain
    from tokenloom_worker.ops.cuda.kernels.attention import Chip
    from tokenloom_worker.ops.cuda.ops import CudaOps

    log.info("checking the Triton kernels; the first start with a model's shape compiles them")
    longer = replace(probe, context=max(probe.context, LONGEST))
    ops = CudaOps(plain.place, queue, longer, Chip(chip.major, chip.multi_processor_count), claim.batch_invariant)
    # In the model's sizes, so that the compiled kernels which are checked are those that serve.
    inputs = Inputs(replace(probe, sizes=replace(probe.sizes, depth=816)), plain.place, probe.dtype)
    fallbacks = failing_ops(ops, plain.ops, inputs, TOLERANCES[probe.dtype])
    try:
        queue.wait()
    except DeviceLostError as error:
        raise StartupError(f"{error}; {KERNELS_VARIABLE}=reference runs without the Triton kernels") from None
    ops.fall_back(fallbacks)
    reproducible = claim.batch_invariant and not fallbacks and ignores_batch(ops, inputs)
    if claim.batch_invariant and not reproducible:
        log.error("despite --batch-invariant, answers on this GPU can depend on the load")
    capturable = claim.graphs and "attention" not in fallbacks  # its twin reads the lengths back
    return replace(
        plain,
        ops=ops,
        capture=Graphs(queue).capture if capturable else None,
        kernels="triton",
        layout="padded rows",
        packing=_PACKING,
        reproducible=reproducible,
        fallbacks=fallbacks,
    )


def _obstacle(generation: int) -> str | None:
    wanted = os.environ.get(KERNELS_VARIABLE) or "triton"
    if wanted not in ("triton", "reference"):
        raise StartupError(f"{KERNELS_VARIABLE} is {wanted!r}; it must be triton or reference")
    if wanted == "reference":
        return f"{KERNELS_VARIABLE} is reference"
    if generation < 8 or torch.version.hip:
        return "this GPU is not an NVIDIA one of compute capability 8.0 or later"
    return None if importlib.util.find_spec("triton") else "Triton is not installed"
