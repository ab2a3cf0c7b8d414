"""Qwen3 with experts, and perhaps a plain MLP in some layers."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, mistral, qwen2
from tokenloom_worker.models.layers.experts import read_experts, with_experts
from tokenloom_worker.models.spec import ModelSpec, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    defaults = {"num_key_value_heads": 4, "intermediate_size": 6144, "max_position_embeddings": 32768}
    config = config.with_defaults(defaults)
    spec = llama.read_spec(config)
    spec = mistral.with_windows(spec, config) if config.flag("use_sliding_window", False) else spec
    expert = replace(llama.read_mlp(config), width=config.count("moe_intermediate_size", 768))
    experts = read_experts(config, expert, count=128, top_k=8, renormalize=config.flag("norm_topk_prob", False))
    period, listed = config.count("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    dense = [index for index in range(spec.layers) if index in listed or (index + 1) % period]
    spec = replace(spec, mlp=experts, other_layers=dict.fromkeys(dense, spec.usual_layer))

    names, own = qwen2.qwen3_names(config), "mlp.experts.{}"
    first = [f"{own}.gate_proj", f"{own}.up_proj"]
    return spec, replace(names, layer=with_experts(names.layer, "mlp.gate", first, f"{own}.down_proj", "mlp.experts"))
