"""Decides how the activations that meet a quantized matrix are rounded."""

import torch

from tokenloom.config.weights import QuantizationOptions
from tokenloom.errors import StartupError
from tokenloom_worker.ops.codes import SPAN, SPLIT, Rounding
from tokenloom_worker.ops.device import Traits
from tokenloom_worker.weights.formats.bitsandbytes import Bitsandbytes
from tokenloom_worker.weights.formats.compressed_tensors import CompressedTensors
from tokenloom_worker.weights.formats.storage import Module, Scheme, Storage, outlier_rounding
from tokenloom_worker.weights.linear import LAYER_ROLES


def choose_rounding(
    storage: Storage, module: Module, scheme: Scheme | None, options: QuantizationOptions, traits: Traits, shards: int
) -> Rounding | None:
    """The format's own, unless the operator or the device rules it out."""
    coding, wanted, threshold = storage.coding, options.activation_rounding, options.outlier_threshold
    if wanted == "static" and module.source.role in LAYER_ROLES and not storage.static:
        raise StartupError(
            f"--activation-rounding is static, but {module.full_name} has no static scale; "
            "that takes --quantize w8a8 and PaddleNLP's scale files, or a checkpoint with input_scale"
        )
    if coding.blocked and wanted == "amx":
        return coding.amx_rounding
    if coding.blocked or (storage.rounds_inputs and wanted in ("auto", "token", "static")):
        floats = wanted == "off" or (module.dtype.itemsize == 4 and wanted != "span" and not coding.rounding)
        return None if floats else traits.rounding_for(4)
    if wanted == "amx" and coding.bits != 4:
        wanted = "auto"
    own = coding.rounding
    if own and own.dtype == torch.float8_e4m3fn and own.dtype not in traits.fast_roundings and wanted != "static":
        own = None  # where it is no faster, it only loses accuracy
    if wanted == "amx":
        own = coding.amx_rounding
    elif coding.levels == "integer" and wanted == "span":
        own = Rounding(steps="span")
    elif coding.levels == "integer" and wanted == "token" and coding.plain and module.source.role in LAYER_ROLES:
        own = Rounding(outliers=own.outliers if own else None)
    elif own is None and wanted == "auto":
        own = _fine_rounding(storage, module, traits, shards)
    if own is None or wanted == "off" or (coding.group or 0) % SPAN:
        return None
    if own.dtype != torch.int8 or own.steps != "row" or isinstance(scheme, CompressedTensors):
        return own
    # A few channels of a norm's output dwarf the rest. Unless calibration has smoothed them, they need finer scales.
    if wanted == "auto" and module.source.role == "block_input":
        return SPLIT if traits.has_amx else Rounding(steps="span")
    llm_int8 = own.outliers is not None or isinstance(scheme, Bitsandbytes)
    return outlier_rounding(threshold) if llm_int8 and threshold is not None else own


def _fine_rounding(storage: Storage, module: Module, traits: Traits, shards: int) -> Rounding | None:
    """A float32 model keeps floats. So do a rank's scattered groups, which pad best if small."""
    padded = storage.scattered and shards > 1
    return traits.fine_rounding(storage.coding) if module.dtype.itemsize == 2 and not padded else None
