"""Qwen2, which has QKV biases, and Qwen3, which normalizes each query and key."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, mistral
from tokenloom_worker.models.spec import ModelSpec, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    if config.values["model_type"] == "qwen2":
        spec, names = llama.read_spec(config), llama.tensor_names(config, qkv_bias=True)
    else:
        spec, names = llama.read_spec(Config({"head_dim": 128} | config.values)), qwen3_names(config)
    if config.flag("use_sliding_window", False):
        first = int(config.number("max_window_layers", 28))
        spec = mistral.with_windows(spec, config, slides=lambda index: index >= first)
    return spec, names


def qwen3_names(config: Config) -> TensorNames:
    bias = config.flag("attention_bias", False)
    names = llama.tensor_names(config, bias, bias)
    return replace(names, layer=replace(names.layer, head_norms=("self_attn.q_norm", "self_attn.k_norm")))
