"""Qwen2, which has QKV biases, and Qwen3, which normalizes each query and key."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, mistral
from tokenloom_worker.models.spec import ModelSpec, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    if config.values["model_type"] == "qwen2":
        spec, names = llama.read_spec(config), llama.tensor_names(config, qkv_bias=True)
    else:
        bias = config.flag("attention_bias", False)
        spec, names = llama.read_spec(Config({"head_dim": 128} | config.values)), llama.tensor_names(config, bias, bias)
        names = replace(names, layer=replace(names.layer, head_norms=("self_attn.q_norm", "self_attn.k_norm")))
    if config.flag("use_sliding_window", False):
        spec = mistral.with_windows(spec, config, first_layer=int(config.number("max_window_layers", 28)))
    return spec, names
