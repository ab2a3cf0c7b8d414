"""Opens a GPU: picks the kernels, checks them, and says so when it must do without."""

import importlib.util
import logging
import os
from dataclasses import replace

import torch

from tokenloom.errors import StartupError
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.checks.trials import LONGEST, Inputs, failing_ops, ignores_batch
from tokenloom_worker.ops.codes import ALIGNED, Packing
from tokenloom_worker.ops.cuda.chip import CHUNK, Chip
from tokenloom_worker.ops.cuda.graphs import Graphs
from tokenloom_worker.ops.cuda.queue import CudaQueue
from tokenloom_worker.ops.device import Claim, Device, DeviceLostError, Traits

log = logging.getLogger(__name__)

KERNELS_VARIABLE = "TOKENLOOM_CUDA_KERNELS"
# Reference ops round each intermediate result to the activations' type, and the kernels only their last.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_PACKING = Packing(outputs=ALIGNED, gated_outputs=ALIGNED, coded_depth=CHUNK)
_RECENT = Chip(capability=90, multiprocessors=132)


def cuda_traits(plain: Traits) -> Traits:
    """Those that `tune_cuda` would give. On a machine with no GPU, those of a recent one."""
    chip = _chip(torch.device("cuda:0")) if torch.cuda.is_available() else _RECENT
    return plain if _obstacle(chip) else replace(plain, packing=_PACKING, fast_roundings=_fast_roundings(chip))


def tune_cuda(plain: Device, claim: Claim, probe: Probe) -> Device:
    """`plain` is the same GPU on the reference ops. Only the calling thread may use the result."""
    torch.cuda.set_device(plain.place)
    chip, queue = _chip(plain.place), CudaQueue(plain.place)
    plain = replace(plain, queue=queue, name=f"{torch.cuda.get_device_properties(plain.place).name} ({plain.place})")
    if obstacle := _obstacle(chip):
        if claim.batch_invariant:
            raise StartupError(f"--batch-invariant needs the Triton kernels, but {obstacle}")
        log.warning("%s, so this worker runs on the slow reference ops", obstacle)
        return plain
    from tokenloom_worker.ops.cuda.ops import CODED_OPS, CudaOps

    log.info("checking the Triton kernels; the first start with a model's shape compiles them")
    longer = replace(probe, context=max(probe.context, LONGEST))
    ops = CudaOps(plain.place, queue, longer, chip, claim.batch_invariant)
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
    # The reference's attention, adapters and experts read indices back, and its coded ops upload codebooks.
    read_on_host = {"attention", "adapt", "mix_experts", "linear_heads", "convolve", "scan", *CODED_OPS}
    capturable = claim.graphs and not read_on_host & {*fallbacks}
    return replace(
        plain,
        ops=ops,
        capture=Graphs(queue).capture if capturable else None,
        kernels="triton",
        layout=f"padded halves, codes in {'rows' if {*CODED_OPS} & {*fallbacks} else 'chunks'}",
        packing=_PACKING,
        fast_roundings=_fast_roundings(chip),
        reproducible=reproducible,
        fallbacks=fallbacks,
    )


def _chip(place: torch.device) -> Chip:
    properties = torch.cuda.get_device_properties(place)
    return Chip(10 * properties.major + properties.minor, properties.multi_processor_count)


def _fast_roundings(chip: Chip) -> tuple[torch.dtype, ...]:
    return (torch.int8, torch.float8_e4m3fn) if chip.has_fp8 else (torch.int8,)


def _obstacle(chip: Chip) -> str | None:
    wanted = os.environ.get(KERNELS_VARIABLE) or "triton"
    if wanted not in ("triton", "reference"):
        raise StartupError(f"{KERNELS_VARIABLE} is {wanted!r}; it must be triton or reference")
    if wanted == "reference":
        return f"{KERNELS_VARIABLE} is reference"
    if chip.capability < 80 or torch.version.hip:
        return "this GPU is not an NVIDIA one of compute capability 8.0 or later"
    return None if importlib.util.find_spec("triton") else "Triton is not installed"
