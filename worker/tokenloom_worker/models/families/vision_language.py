"""The language model within a multimodal checkpoint. Its images, where they are served, are in `inputs/families/`."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import deepseek, gemma, gemma4, llama, ministral3, mistral, qwen2, qwen3_5
from tokenloom_worker.models.spec import ModelSpec, TensorNames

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
    "ministral3": (ministral3.describe, _MISTRAL | {"vocab_size": 131072, "num_hidden_layers": 34}),
    "deepseek_v3": (deepseek.describe, {}),
    "kimi_k2": (deepseek.describe, {}),
    "gemma3_text": (gemma.describe_3, {}),
    "gemma4_text": (gemma4.describe, {}),
    "gemma4_unified_text": (gemma4.describe_unified, {}),
}
# The language model of a checkpoint that names none, and whether its head is tied unless it says otherwise.
_USUAL = {"gemma3": ("gemma3_text", True), "mistral3": ("mistral", True), "kimi_k25": ("deepseek_v3", True)}
_USUAL |= {"gemma4": ("gemma4_text", True), "gemma4_unified": ("gemma4_unified_text", True)}
_USUAL |= {name: (f"{name}_text", False) for name in ("qwen3_5", "qwen3_5_moe")}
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
    return spec, replace(names, head=head, within=_PREFIXES)
