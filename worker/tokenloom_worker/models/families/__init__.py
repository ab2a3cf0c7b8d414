"""The registry of families, by the `model_type` in config.json."""

from collections.abc import Callable
from dataclasses import replace

from tokenloom.errors import StartupError
from tokenloom.imports import installed_entry_points
from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import (
    baichuan,
    bert,
    bloom,
    chatglm,
    deepseek,
    falcon,
    gemma,
    gemma4,
    glm4,
    glm4_moe,
    gpt2,
    gpt_bigcode,
    gpt_neox,
    gpt_oss,
    granite,
    granite_hybrid,
    internlm,
    lfm2,
    llama,
    ministral3,
    mistral,
    mixtral,
    modernbert,
    moss,
    olmo,
    opt,
    phi3,
    qwen,
    qwen2,
    qwen3_5,
    qwen3_moe,
    smollm3,
    stablelm,
    vision_language,
)
from tokenloom_worker.models.spec import ModelSpec, TensorNames
from tokenloom_worker.models.unread_keys import exact_positions, refuse_unread_keys, restates

Family = Callable[[Config], tuple[ModelSpec, TensorNames]]

ENTRY_POINTS = "tokenloom.families"
FAMILIES: dict[str, Family] = {
    "aquila": llama.describe,
    "baichuan": baichuan.describe,
    "bert": bert.describe,
    "bloom": bloom.describe,
    "camembert": bert.describe_roberta,
    "chatglm": chatglm.describe,
    "codegen": moss.describe,
    "deepseek_v3": deepseek.describe,
    "falcon": falcon.describe,
    "gemma2": gemma.describe_2,
    "gemma3": vision_language.describe,
    "gemma3_text": gemma.describe_3,
    "gemma4": vision_language.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified": vision_language.describe,
    "gemma4_unified_text": gemma4.describe_unified,
    "glm4": glm4.describe,
    "glm4_moe": glm4_moe.describe,
    "glm4_moe_lite": glm4_moe.describe_lite,
    "gpt2": gpt2.describe,
    "gpt_bigcode": gpt_bigcode.describe,
    "gpt_neox": gpt_neox.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoe": granite.describe_moe,
    "granitemoehybrid": granite_hybrid.describe,
    "idefics3": vision_language.describe,
    "internlm": internlm.describe,
    "internlm2": internlm.describe,
    "kimi_k2": deepseek.describe,
    "kimi_k25": vision_language.describe,
    "lfm2": lfm2.describe,
    "llama": llama.describe,
    "llava": vision_language.describe,
    "ministral": mistral.describe,
    "ministral3": ministral3.describe,
    "mistral": mistral.describe,
    "mistral3": vision_language.describe,
    "mixtral": mixtral.describe,
    "modernbert": modernbert.describe,
    "moss": moss.describe,
    "mpnet": bert.describe_mpnet,
    "olmo2": olmo.describe_2,
    "olmo3": olmo.describe_3,
    "opt": opt.describe,
    "phi3": phi3.describe,
    "qwen": qwen.describe,
    "qwen2": qwen2.describe,
    "qwen2_moe": qwen3_moe.describe_2,
    "qwen3": qwen2.describe,
    "qwen3_5": vision_language.describe,
    "qwen3_5_moe": vision_language.describe,
    "qwen3_5_moe_text": qwen3_5.describe_moe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_next": qwen3_5.describe_next,
    "qwen3_vl": vision_language.describe,
    "qwen3_vl_moe": vision_language.describe,
    "RefinedWeb": falcon.describe,
    "RefinedWebModel": falcon.describe,
    "roberta": bert.describe_roberta,
    "smollm3": smollm3.describe,
    "smolvlm": vision_language.describe,
    "stablelm": stablelm.describe,
    "stablelm_epoch": stablelm.describe,
    "xlm-roberta": bert.describe_roberta,
    "xverse": llama.describe,
}


def find_family(config: Config) -> Family | None:
    """An installed package's entry point wins over a family of ours."""
    name = config.values.get("model_type")
    if not isinstance(name, str):
        raise config.error("model_type", "the name of an architecture")
    for entry in installed_entry_points(ENTRY_POINTS, name):
        try:
            family: Family = entry.load()
        except Exception as error:
            raise StartupError(f"the installed family {name} ({entry.value}) cannot be imported: {error!r}") from None
        return family
    return FAMILIES.get(name)


def describe(config: Config, family: Family | None = None) -> tuple[ModelSpec, TensorNames]:
    family = family or find_family(config)
    if family is None:
        raise config.error("model_type", f"one of {', '.join(FAMILIES)}")
    spec, names = family(config)
    if not config.flag("is_causal", True) and not spec.attention.bidirectional:
        raise config.error("is_causal", "true, since this family's tokens see only earlier ones")
    for attention in (spec.attention, *spec.other_attentions):
        if attention.heads % attention.kv_heads:
            raise StartupError(
                f"config.json has {attention.heads} attention heads, "
                f"which its {attention.kv_heads} KV heads do not divide"
            )
    text = config.within("text_config") if "text_config" in config else config
    refuse_unread_keys(text, lambda key: restates(spec, key, text.values[key]) or _reads(family, config, key))
    positions = max(spec.max_positions, spec.rotary.reach if spec.rotary else 0)
    return replace(spec, max_positions=exact_positions(text, positions)), names


def _reads(family: Family, config: Config, key: str) -> bool:
    """Whether the family notices nonsense in the key's place. So no family has to list its keys."""
    nonsense: dict[str, object] = {key: "nonsense"}
    if "text_config" in config:
        nonsense = {"text_config": config.section("text_config") | nonsense}
    try:
        return family(Config(dict.fromkeys(config.nulls) | config.values | nonsense)) != family(config)
    except Exception:
        return True
