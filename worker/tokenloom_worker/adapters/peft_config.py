"""Reads adapter_config.json with peft, and refuses by name each option that is not served."""

import dataclasses
from typing import Any

import peft

from tokenloom.errors import StartupError
from tokenloom_worker.adapters.files import CONFIG
from tokenloom_worker.models.config import Config

_KINDS = {
    "LORA": peft.LoraConfig,
    "PROMPT_TUNING": peft.PromptTuningConfig,
    "P_TUNING": peft.PromptEncoderConfig,
    "PREFIX_TUNING": peft.PrefixTuningConfig,
}
_SERVED = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "modules_to_save"}
_SERVED |= {"peft_type", "task_type", "init_lora_weights", "num_virtual_tokens", "base_model_name_or_path"}
# The tensors' names and shapes show all that these did.
_IMPLIED = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "bias"}
_IMPLIED |= {"lora_bias", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie", "prefix_projection"}
_IMPLIED |= {"token_dim", "num_layers", "num_attention_heads", "num_transformer_submodules", "target_parameters"}
# These say where it came from, or how it was trained.
_HISTORY = {"auto_mapping", "peft_version", "revision", "inference_mode", "merge_weights"}
_HISTORY |= {"lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "init_weights"}
_HISTORY |= {"prompt_tuning_init", "prompt_tuning_init_text", "tokenizer_name_or_path", "tokenizer_kwargs"}
_HISTORY |= {"encoder_reparameterization_type", "encoder_hidden_size", "encoder_num_layers", "encoder_dropout"}
# These set up the starting values, and init_lora_weights says whether that changed the base.
_HISTORY |= {"corda_config", "astra_config", "loftq_config", "lora_ga_config"}
# These only change the backward pass, or add noise while it trains.
_HISTORY |= {"velora_config", "monteclora_config"}
# Other trainers add these: learning rates, and the type of the weights.
_HISTORY |= {"loraplus_lr_ratio", "lorap_lr_ratio", "lorap_emb_lr", "lora_dtype"}
_TASKS = ("CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION")
_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # the others change the base's weights too


def read_config(given: Config) -> Any:
    values = given.values
    if str(values.get("peft_type")) not in _KINDS:
        raise given.error("peft_type", f"one of {', '.join(_KINDS)}")
    kind = _KINDS[values["peft_type"]]
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    others = values.keys() - _SERVED - _IMPLIED - _HISTORY
    if unserved := sorted(key for key in others if values[key] and values[key] != defaults.get(key)):
        raise StartupError(f"{CONFIG} sets {', '.join(unserved)}, which tokenloom does not implement")
    if values.get("task_type", _TASKS[0]) not in _TASKS:
        raise given.error("task_type", _TASKS[0])
    if values.get("init_lora_weights", True) not in _STARTS:
        raise given.error(
            "init_lora_weights",
            "one that leaves the base as it is; peft converts such an adapter to a plain LoRA when it is saved with "
            "path_initial_model_for_weight_conversion",
        )
    try:
        return kind(**{key: value for key, value in values.items() if key in defaults and key in _SERVED})
    except (TypeError, ValueError) as error:
        raise StartupError(f"peft refuses {CONFIG}: {error}") from None
