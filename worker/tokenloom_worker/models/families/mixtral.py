"""Mixtral: Mistral with experts."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, mistral
from tokenloom_worker.models.layers.experts import read_experts, with_experts
from tokenloom_worker.models.spec import ModelSpec, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    defaults = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072}
    spec = llama.read_spec(config.with_defaults(defaults), theta=1e6)
    spec = replace(spec, mlp=read_experts(config, llama.read_mlp(config), count=8, top_k=2))
    spec = mistral.with_windows(spec, config) if "sliding_window" in config else spec
    names, router, expert = llama.tensor_names(config), "block_sparse_moe.gate", "block_sparse_moe.experts.{}"
    layer = replace(names.layer, aliases={"mlp.gate.weight": [router]})
    layer = with_experts(layer, router, [f"{expert}.w1", f"{expert}.w3"], f"{expert}.w2", stacked="mlp.experts")
    return spec, replace(names, layer=layer)
