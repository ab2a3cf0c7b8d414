"""Keeps a key of config.json that changes a model's arithmetic from being ignored.

Many checkpoints borrow a well-known model_type and add a key that only their own code or another server reads. Configs
also hold any number of harmless keys, so the ones that matter are listed here.
"""

import logging
from collections.abc import Callable
from typing import Any

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.spec import ModelSpec

log = logging.getLogger(__name__)

_FACTORS = (
    *("scale_emb", "embedding_multiplier", "residual_multiplier", "output_multiplier_scale", "logits_scaling"),
    *("logit_scale", "partial_rotary_factor", "rotary_pct", "rope_pct", "rope_ratio"),
)
_SWITCHES = (
    *("scale_embedding", "use_mup", "norm_head", "scale_attn_by_inverse_layer_idx", "use_bidirectional_attention"),
    *("use_parallel_residual", "parallel_attn", "apply_residual_connection_post_layernorm", "alibi", "use_alibi"),
    *("rope_interleaved", "rope_traditional"),
)
_AMOUNTS = (
    *("scale_depth", "dim_model_base", "attention_multiplier", "query_pre_attn_scalar", "clip_qkv", "llama_4_scaling"),
    *("attn_logit_softcapping", "final_logit_softcapping", "rope_local_base_freq", "attention_chunk_size"),
)
# For each key, whether a value leaves the arithmetic as it is without the key.
_IS_NEUTRAL: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_FACTORS, lambda value: value == 1),
    **dict.fromkeys(_SWITCHES + _AMOUNTS, lambda value: not value),
    **dict.fromkeys(("scale_attn_weights", "rope_is_neox_style"), bool),
    **dict.fromkeys(
        ("rope_scaling", "rope_parameters"),
        lambda value: not isinstance(value, dict) or value.get("rope_type", value.get("type", "default")) == "default",
    ),
    "no_rope_layers": lambda value: not isinstance(value, list) or all(value),  # a 1 is a layer that rotates
    "layer_types": lambda value: not isinstance(value, list) or all(kind == "full_attention" for kind in value),
}


def refuse_unread_keys(config: Config, is_read: Callable[[str], bool]) -> None:
    given = {key: value for key, value in config.values.items() if key in _IS_NEUTRAL and not _IS_NEUTRAL[key](value)}
    if unread := {key: value for key, value in given.items() if not is_read(key)}:
        raise config.unread(unread)


def restates(spec: ModelSpec, key: str, value: object) -> bool:
    """Whether the model is what the key asks for anyway, as when a config has one setting in two spellings."""
    if key in ("partial_rotary_factor", "rotary_pct", "rope_pct") and spec.rotary and isinstance(value, float):
        return spec.rotary.size <= value * spec.attention.head_size < spec.rotary.size + 1
    if key in ("use_parallel_residual", "parallel_attn"):
        return spec.parallel_residual
    return key in ("alibi", "use_alibi") and spec.attention.alibi is not None


def exact_positions(config: Config, positions: int) -> int:
    """How many of them are served. Dual chunk attention is plain attention within its first chunk, and only there."""
    if not config.section("dual_chunk_attention_config"):
        return positions
    chunks = config.within("dual_chunk_attention_config")
    size = chunks.count("chunk_size", 8192)
    limit = min(size, chunks.count("original_max_position_embeddings", size))  # past the latter, it scales its scores
    if limit < positions:
        log.info("dual chunk attention is not implemented, so the context ends at %d, where it would begin", limit)
    return min(limit, positions)
