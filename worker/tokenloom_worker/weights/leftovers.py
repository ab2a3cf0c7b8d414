"""Which tensors of a checkpoint may go unused. Skipping any other would serve another model than was trained."""

import re
from collections.abc import Collection

_HARMLESS = (
    # Buffers that follow from the config: masks, rotary tables and positions.
    r"(^|\.)(attn|attention)\.bias$|^bias$",
    r"(^|\.)(masked_bias|causal_mask|future_mask|position_ids|embed_positions|_float_tensor)$",
    r"(^|\.)(inv_freq|original_inv_freq|cos_cached|sin_cached|logn_tensor)$",
    # A trainer's bookkeeping.
    r"(^|\.)(_extra_state|version)$|^(step|global_step|iteration|epoch)$",
    # Heads beside the language model's, which its logits do not depend on; and SigLIP's pooling head.
    r"(^|\.)(v_head|value_head|multiple_choice_head|medusa_head|mtp|mtp_layers)\.",
    r"^vision_(tower|model)\.head\.",
    # An EAGLE-3 head's maps between its vocabulary and the model's, which are read apart from its weights.
    r"^(d2t|t2d)$",
    # ChatGLM's P-tuning, which is served as an adapter.
    r"(^|\.)prefix_encoder\.",
    # Scales for rounding that is optional, that of attention and its cache.
    r"\.([qkv]|kv|prob)_(scale|zero_point)$|\.[kv]_proj\.[kv]_bias$|_quanter\b",
)
# Of a quantized matrix: what only describes it, and scales for rounding its inputs or outputs, which is optional.
_DESCRIBING = re.compile(
    r"(.+)\.(weight_(shape|format|g_idx|zero_point)|wf\w*|(input|output|activation|act)_(global_)?(scale|zero_point))"
)
_AWQ_SCALES = re.compile(r"(.+\.)(act|gelu_impl)\.scales")  # that format reads them with the matrix that follows


def prediction_layers(stored: Collection[str], wanted: Collection[str]) -> tuple[str, ...]:
    """The prefixes of layers that draft a further token, which DeepSeek and GLM number on from the model's last."""
    layers = (name.removesuffix("enorm.weight") for name in stored if name.endswith(".enorm.weight"))
    return tuple(layer for layer in layers if not any(name.startswith(layer) for name in wanted))


def is_harmless(name: str, quantized: Collection[str] = ()) -> bool:
    """`quantized` are the modules whose matrices are stored so."""
    if scales := _AWQ_SCALES.fullmatch(name):
        return any(module.startswith(scales[1]) for module in quantized)
    describing = _DESCRIBING.fullmatch(name)
    return bool(describing and describing[1] in quantized) or any(re.search(each, name) for each in _HARMLESS)
