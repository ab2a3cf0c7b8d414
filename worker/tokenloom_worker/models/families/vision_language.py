"""The language model within a multimodal checkpoint. Its images, where they are served, are in `inputs/families/`."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import (
    deepseek,
    gemma,
    gemma4,
    llama,
    ministral3,
    mistral,
    qwen2,
    qwen3_5,
    qwen3_vl,
)
from tokenloom_worker.models.spec import ImageSpec, ModelSpec, TensorNames

# A nested config is saved without the values that are its class's defaults.
_LLAMA = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
_LLAMA |= {"num_hidden_layers": 32, "num_attention_heads": 32}
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = _LLAMA | {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}
_LANGUAGE_MODELS = {
    "llama": (llama.describe, _LLAMA),
    "mistral": (mistral.describe, _MISTRAL),
    "qwen2": (qwen2.describe, _QWEN),
    "qwen3": (qwen2.describe, _QWEN),
    "qwen3_5_text": (qwen3_5.describe, {}),
    "qwen3_5_moe_text": (qwen3_5.describe_moe, {}),
    "qwen3_vl_text": (qwen3_vl.describe, {}),
    "qwen3_vl_moe_text": (qwen3_vl.describe_moe, {}),
    "ministral3": (ministral3.describe, _MISTRAL | {"vocab_size": 131072, "num_hidden_layers": 34}),
    "deepseek_v3": (deepseek.describe, {}),
    "kimi_k2": (deepseek.describe, {}),
    "gemma3_text": (gemma.describe_3, {}),
    "gemma4_text": (gemma4.describe, {}),
    "gemma4_unified_text": (gemma4.describe_unified, {}),
}
_QWENS = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
# The language model of a checkpoint that names none, and whether its head is tied unless it says otherwise.
_USUAL = {"gemma3": ("gemma3_text", True), "mistral3": ("mistral", True), "kimi_k25": ("deepseek_v3", True)}
_USUAL |= {"gemma4": ("gemma4_text", True), "gemma4_unified": ("gemma4_unified_text", True)}
_USUAL |= {name: (f"{name}_text", False) for name in _QWENS}
_PREFIXES = {
    "language_model.": "",  # LLaVA
    "model.language_model.": "model.",  # the same, as transformers holds it in memory
    "model.text_model.": "model.",  # Idefics3
    "lm_head.": "lm_head.",
    "score.": "score.",  # a classifier's head, which must not go unnoticed
}


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    text, (usual, tied) = config.within("text_config"), _USUAL.get(config.values["model_type"], ("llama", False))
    if (kind := str(text.values.get("model_type", usual))) not in _LANGUAGE_MODELS:
        raise text.error("model_type", f"one of {', '.join(_LANGUAGE_MODELS)}")
    family, defaults = _LANGUAGE_MODELS[kind]
    spec, names = family(config.within("text_config", defaults))
    head = replace(names.head, tied=names.head.tied or config.flag("tie_word_embeddings", tied))
    return replace(spec, images=_read_images(config, spec)), replace(names, head=head, within=_PREFIXES)


def _read_images(config: Config, spec: ModelSpec) -> ImageSpec:
    family, text = config.values["model_type"], config.within("text_config")
    if family in _QWENS:
        return qwen3_vl.read_images(config, spec)
    if family == "gemma3":
        return ImageSpec(bidirectional="all layers")
    if family == "gemma4":
        if (pad := text.token("pad_token_id", 0)) >= spec.vocab_size:
            raise text.error("pad_token_id", f"below the vocabulary's size, {spec.vocab_size}")
        return ImageSpec(bidirectional="windowed layers" if "use_bidirectional_attention" in text else "", token_id=pad)
    return ImageSpec()
