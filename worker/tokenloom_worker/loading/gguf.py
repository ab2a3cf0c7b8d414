"""Fits a GGUF model's tensors to its family, from the headers alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import torch

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.gguf_names import GgufNames
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.weights.gguf.source import GgufSource
from tokenloom_worker.weights.gguf.tensors import FLOATS, GgufCheckpoint, View

# A file has the text model of a multimodal checkpoint alone, and adapters name its modules from the whole.
_WITHIN = {"language_model.": "", "model.language_model.": "model.", "model.text_model.": "model.", "": ""}


def with_gguf_types(
    source: GgufSource, config: Config, spec: ModelSpec, names: TensorNames, adapted: bool
) -> tuple[Config, TensorNames]:
    """Writes each module's type into the config, so that memory can be planned. Adapters need the family's modules."""
    names = replace(names, within=_WITHIN)
    found = GgufNames(source, spec, names)
    if not adapted and (apart := found.with_one_type_a_module()) != names:
        names, found = apart, GgufNames(source, spec, apart)
    matrices = {name.removesuffix(".weight"): view for name, view in found.views.items() if view.is_matrix}
    if not any(view.block_type or view.is_widened for view in matrices.values()):
        return config, names
    settings = {
        "quant_method": "gguf",
        "name": _summary(matrices),
        "types": {module: view.block_type for module, view in matrices.items()},
        "input_orders": {module: view.input_order for module, view in matrices.items() if view.input_order},
    }
    return Config(dict.fromkeys(config.nulls) | config.values | {"quantization_config": settings}), names


def open_gguf(source: GgufSource, spec: ModelSpec, names: TensorNames, dtype: torch.dtype) -> GgufCheckpoint:
    """Types without a kernel are widened to `dtype`."""
    return GgufCheckpoint(source.name, source.files, GgufNames(source, spec, names).views, dtype)


def _summary(matrices: Mapping[str, View]) -> str:
    """Such as "GGUF Q4_K+Q6_K (IQ2_S widened to floats)", for the start-up summary."""
    kept, widened = Counter[str](), Counter[str]()
    for view in matrices.values():
        for name in set(view.types) - FLOATS.keys():
            (widened if view.is_widened else kept)[name] += len(view.rows) * view.runs[0].depth
    note = f" ({_commonest_first(widened)} widened to floats)" if widened else ""
    return f"GGUF {_commonest_first(kept)}".strip() + note


def _commonest_first(counts: Counter[str]) -> str:
    return "+".join(sorted(counts, key=lambda name: (-counts[name], name)))
