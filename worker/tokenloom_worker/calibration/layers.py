"""From a layer and what was seen of it to the tensors that are written."""

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom_worker.calibration.folding import StoredLayer
from tokenloom_worker.calibration.observing import Observed
from tokenloom_worker.calibration.rounding import round_matrix, storable
from tokenloom_worker.calibration.schemes import OutputScheme
from tokenloom_worker.calibration.smoothing import bounded, choose_factors
from tokenloom_worker.ops.codes import LARGEST


def quantize_layer(layer: StoredLayer, seen: Observed, scheme: OutputScheme, dtype: torch.dtype) -> dict[str, Tensor]:
    """By their names in the checkpoint. `layer` and `seen` are used up."""
    for name, source in layer.sources.items():
        if not (layer.weights[name].isfinite().all() and seen.inputs[name].moments.isfinite().all()):
            raise StartupError(f"the weights or the inputs of {' or '.join(source.modules)} are not finite")
    _smooth(layer, seen, scheme)
    tensors = layer.unquantized()
    for name, source in layer.sources.items():
        inputs, widths = seen.inputs.pop(name), list(source.modules.values())
        levels, steps = round_matrix(layer.weights.pop(name), inputs, scheme, dtype)
        for module, *own in zip(source.modules, levels.split(widths), steps.split(widths), strict=True):
            tensors |= {f"{module}.{kind}": tensor for kind, tensor in scheme.tensors(*own).items()}
            if scheme.activations == "static":
                tensors[f"{module}.input_scale"] = storable(inputs.peaks.max()[None] / scheme.largest, dtype)
    if scheme.cache:
        keys, values = storable(seen.cache_peaks.amax(2)[..., None, None] / LARGEST[scheme.cache], dtype)
        tensors |= {f"{layer.attention_module}.k_scale": keys, f"{layer.attention_module}.v_scale": values}
    return tensors


def _smooth(layer: StoredLayer, seen: Observed, scheme: OutputScheme) -> None:
    """All factors are chosen first: a fold into a matrix's rows would misstate how much each of them matters."""
    chosen = [
        (
            fold,
            choose_factors(fold, [layer.weights[name] for name in fold.readers], seen.inputs[fold.readers[0]], scheme),
        )
        for fold in layer.folds()
    ]
    keys, values = seen.cache_peaks
    for fold, factors in chosen:
        taken = layer.apply(fold, factors)
        seen.inputs.update({name: seen.inputs[name].divided(taken) for name in fold.readers})
        if layer.attention.output in fold.readers:
            values /= taken.view(len(values), -1, values.shape[1])[:, 0]
    if scheme.cache == torch.int8:  # a head has one step, and a few channels of its keys are far larger than the rest
        keys /= layer.divide_keys(bounded(keys))
