"""EAGLE-3 heads, as EAGLE and SpecForge save them, and as the `speculators` library does."""

import re
from collections.abc import Collection
from dataclasses import replace

from tokenloom.errors import StartupError
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.drafter_spec import DrafterSpec
from tokenloom_worker.models.families import llama, mistral, qwen2
from tokenloom_worker.models.layers.joined_attention import JoinedAttentionSpec
from tokenloom_worker.models.spec import Head, ModelSpec, TensorNames

TOKEN_OFFSETS = "d2t"  # the tensor that says how far each token of a reduced vocabulary lies from its id in the whole

_KIND, _LAYER, _TAPS = "speculators_model_type", "transformer_layer_config", "eagle_aux_hidden_state_layer_ids"
_CLASS = re.compile(r"ForCausalLMEagle3|Eagle3\w*ForCausalLM")
_PREFIXES = {"model.midlayer.": "layers.0.", "midlayer.": "layers.0.", "model.": "", "": ""}


def is_named_head(config: Config) -> bool:
    return _KIND in config or bool(_CLASS.search(str(config.values.get("architectures"))))


def is_head(config: Config) -> bool:
    """The first ones call themselves Llama models."""
    return is_named_head(config) or "draft_vocab_size" in config


def describe(
    config: Config, served: ModelSpec, served_names: TensorNames, stored: Collection[str] | None
) -> tuple[ModelSpec, TensorNames]:
    """`stored` has the names of its tensors. Until those are known, it is taken to have tables of its own."""
    if config.values.get(_KIND, "eagle3") != "eagle3":
        raise config.error(_KIND, "eagle3")
    if config.section("eagle_config").get("use_aux_hidden_state") is False:
        raise config.within("eagle_config").error("use_aux_hidden_state", "true")
    layer = config.within(_LAYER) if _KIND in config else config
    if layer.values.get("model_type", "llama") not in ("llama", "qwen3"):
        raise layer.error("model_type", "llama or qwen3")
    spec = llama.read_spec(layer.with_defaults({"num_hidden_layers": 1, "vocab_size": served.vocab_size}))
    if "sliding_attention" in str(layer.values.get("layer_types")):
        spec = mistral.with_windows(spec, layer)

    def has(module: str) -> bool:
        return stored is None or any(name.endswith(f"{module}.weight") for name in stored)

    borrowed = [table for table, module in (("embedding", "embed_tokens"), ("head", "lm_head")) if not has(module)]
    drafter = _read_drafter(config, spec, served, borrowed)
    _require_fit(spec, drafter, served)
    bias, head_norms = layer.flag("attention_bias", False), stored is not None and has("q_norm")
    names = qwen2.qwen3_names(layer) if head_norms else llama.tensor_names(layer, bias, bias)
    names = replace(
        names,
        prefix="",
        embedding=served_names.prefix + served_names.embedding if "embedding" in borrowed else "embed_tokens",
        layer=replace(names.layer, normed_input=True),
        head=served_names.head if "head" in borrowed else Head("lm_head"),
        within=_PREFIXES,
    )
    first = replace(spec.usual_layer, mixer=JoinedAttentionSpec(**vars(spec.attention)))
    # Its config often has only the length that it was trained on. The policy finds out how it does on longer texts.
    return replace(spec, max_positions=served.max_positions, other_layers={0: first}, drafter=drafter), names


def _read_drafter(config: Config, spec: ModelSpec, served: ModelSpec, borrowed: list[str]) -> DrafterSpec:
    taps, settings = _read_taps(config, served.layers), config.with_defaults(config.section("eagle_config"))
    return DrafterSpec(
        taps=taps,
        tap_width=config.count("target_hidden_size", spec.hidden_size),
        tap_norms=[f"fc_norm.{index}" for index in range(len(taps))] if settings.flag("fc_norm", False) else (),
        joined_norm="input_norm" if settings.flag("norm_before_fc", False) else None,
        merge="fc",
        embedding_norm="layers.0.input_layernorm",
        hidden_norm="layers.0.hidden_norm",
        entry=None,
        normed_residual=settings.flag("norm_before_residual", _KIND in config),
        chains_normed=settings.flag("norm_output", False),
        draft_vocab_size=config.count("draft_vocab_size", spec.vocab_size),
        borrowed=borrowed,
    )


def _read_taps(config: Config, layers: int) -> list[int]:
    taps = config.indices(_TAPS)
    if not taps and (taps := config.within("eagle_config").indices(_TAPS))[:1] == [1]:
        taps = [index + 1 for index in taps]  # SpecForge names the layers whose results it takes, and starts with 1
    taps = taps or [2, layers // 2, layers - 3]
    if not 0 <= min(taps) <= max(taps) <= layers:
        raise StartupError(f"it reads the inputs of layers {taps}, but the model has {layers} layers")
    return taps


def _require_fit(spec: ModelSpec, drafter: DrafterSpec, served: ModelSpec) -> None:
    sizes = [
        ("a hidden size", drafter.tap_width, served.hidden_size),
        ("a vocabulary", spec.vocab_size, served.vocab_size),
    ]
    if drafter.borrowed:
        sizes.append(("embeddings", spec.hidden_size, served.embedding_size or served.hidden_size))
    for name, own, theirs in sizes:
        if own != theirs:
            raise StartupError(f"it was made for a model with {name} of {own}, not {theirs}")
    if drafter.draft_vocab_size != spec.vocab_size and "head" in drafter.borrowed:
        raise StartupError(f"it has a vocabulary of its own, of {drafter.draft_vocab_size} tokens, but no lm_head")
