"""Opens a GPU: picks the kernels, checks them, and says so when it must do without."""

import hashlib
import importlib.util
import logging
import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from tokenloom.errors import StartupError
from tokenloom_worker.ops.checks.inputs import LONGEST, Inputs
from tokenloom_worker.ops.checks.probe import Probe
from tokenloom_worker.ops.checks.trials import failing_ops, ignores_batch
from tokenloom_worker.ops.checks.witness import Witness
from tokenloom_worker.ops.codes import ALIGNED, CHUNK, Packing
from tokenloom_worker.ops.cuda.chip import Chip
from tokenloom_worker.ops.cuda.graphs import Graphs
from tokenloom_worker.ops.cuda.queue import CudaQueue
from tokenloom_worker.ops.device import Claim, Device, DeviceLostError, Traits

if TYPE_CHECKING:  # it imports Triton, which may be absent
    from tokenloom_worker.ops.cuda.ops import CudaOps

log = logging.getLogger(__name__)

KERNELS_VARIABLE = "TOKENLOOM_CUDA_KERNELS"
# Reference ops round each intermediate result to the activations' type, and the kernels only their last.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_DEPENDS = "answers on this GPU can depend on the load, since a kernel failed its check"
_PACKING = Packing(outputs=ALIGNED, gated_outputs=ALIGNED, coded_depth=CHUNK)
_RECENT = Chip(capability=90, multiprocessors=132)


def cuda_traits(plain: Traits) -> Traits:
    """Those that `tune_cuda` would give. On a machine with no GPU, those of a recent one."""
    chip = chip_of(torch.device("cuda:0")) if torch.cuda.is_available() else _RECENT
    return plain if _obstacle(chip) else replace(plain, packing=_PACKING, fast_roundings=_fast_roundings(chip))


def tune_cuda(plain: Device, claim: Claim, probe: Probe) -> Device:
    """`plain` is the same GPU on the reference ops. Only the calling thread may use the result."""
    torch.cuda.set_device(plain.place)
    chip, queue = chip_of(plain.place), CudaQueue(plain.place)
    plain = replace(plain, queue=queue, name=f"{torch.cuda.get_device_properties(plain.place).name} ({plain.place})")
    if obstacle := _obstacle(chip):
        log.warning("%s, so this worker runs on the slow reference ops, and answers can depend on the load", obstacle)
        return plain
    from tokenloom_worker.ops.cuda.ops import CODED_OPS, CudaOps

    log.info("checking the Triton kernels; the first start with a model's shape compiles them")
    if claim.batch_invariant:
        _forbid_split_sums()
    longer = replace(probe, context=max(probe.context, LONGEST))
    ops = CudaOps(plain.place, queue, longer, chip, claim.batch_invariant)
    # In the model's sizes, so that the compiled kernels which are checked are those that serve.
    inputs = Inputs(replace(probe, sizes=replace(probe.sizes, depth=816)), plain.place, probe.dtype)
    failing = partial(failing_ops, ops, plain.ops, inputs, TOLERANCES[probe.dtype])
    fallbacks = failing(None)
    while again := [op for op in fallbacks if ops.retreat(op)]:
        fallbacks = [op for op in fallbacks if op not in again] + failing(again)
    try:
        queue.wait()
    except DeviceLostError as error:
        raise StartupError(f"{error}; {KERNELS_VARIABLE}=reference runs without the Triton kernels") from None
    ops.fall_back(fallbacks)
    reproducible = claim.batch_invariant and not fallbacks and ignores_batch(ops, inputs)
    if claim.batch_invariant and not reproducible:
        log.error(_DEPENDS)
    ops.matmuls.seen.clear()  # those were not the model's
    witness = Witness(ops, probe.dtype, plain.place, skipped=fallbacks)

    def check_weights(device: Device, rows: int) -> Device:
        log.info("checking the kernels on the model's own weights")
        ops.fall_back(missed := witness.failing_ops(plain.ops, TOLERANCES[probe.dtype]))
        careful, steady = ops.matmuls.check(queue, plain.place, probe.dtype, TOLERANCES[probe.dtype], rows)
        if wrong := failing(careful):
            raise StartupError(f"no kernel for {wrong[0]} is right on this GPU; set {KERNELS_VARIABLE}=reference")
        if device.reproducible and (missed or not steady):
            log.error(_DEPENDS)
            device = replace(device, reproducible=False)
        return replace(device, fallbacks=[*device.fallbacks, *missed], variant=_variant(plain.place, chip, ops))

    # The reference's attention, adapters and experts read indices back, and its coded ops upload codebooks.
    read_on_host = {"attention", "adapt", "mix_experts", "linear_heads", "convolve", "scan", *CODED_OPS}
    capturable = claim.graphs and not read_on_host & {*fallbacks}
    return replace(
        plain,
        ops=ops,
        capture=Graphs(queue).capture if capturable else None,
        kernels="triton",
        layout=f"padded halves, codes in {'rows' if {*CODED_OPS} & {*fallbacks} else 'chunks, or rows at 8 bits'}",
        packing=_PACKING,
        fast_roundings=_fast_roundings(chip),
        reproducible=reproducible,
        fallbacks=fallbacks,
        answers_differ=reproducible,
        weight_check=check_weights,
    )


def _forbid_split_sums() -> None:
    """cuBLAS splits a sum among programs when the batch is small. Only cuBLASLt can be told not to."""
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)


def _variant(place: torch.device, chip: Chip, ops: "CudaOps") -> str:
    """As `Device.variant`. The code stands for the tiles and kernels that this worker chose."""
    import triton

    code = hashlib.sha256(repr((chip, chip.table, ops.matmuls.choices)).encode()).hexdigest()[:8]
    name = torch.cuda.get_device_properties(place).name
    return f"{triton.__version__} on {name}, torch {torch.__version__}, tiles {code}"


def chip_of(place: torch.device) -> Chip:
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
