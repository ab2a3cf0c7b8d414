"""Qwen3 with experts, and perhaps a plain MLP in some layers; and Qwen2, which has a shared expert too."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, mistral, qwen2
from tokenloom_worker.models.layers.experts import ExpertsSpec, read_experts, with_experts, with_shared_expert
from tokenloom_worker.models.spec import ModelSpec, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    defaults = {"num_key_value_heads": 4, "intermediate_size": 6144, "max_position_embeddings": 32768}
    config = config.with_defaults(defaults)
    spec = llama.read_spec(config)
    spec = mistral.with_windows(spec, config) if config.flag("use_sliding_window", False) else spec
    expert = replace(llama.read_mlp(config), width=config.count("moe_intermediate_size", 768))
    experts = read_experts(config, expert, count=128, top_k=8, renormalize=config.flag("norm_topk_prob", False))
    return with_routed(config, spec, qwen2.qwen3_names(config), experts)


def describe_2(config: Config) -> tuple[ModelSpec, TensorNames]:
    defaults = {"num_key_value_heads": 16, "intermediate_size": 5632, "max_position_embeddings": 32768}
    config = config.with_defaults(defaults)
    spec, mlp = llama.read_spec(config), llama.read_mlp(config)
    if config.flag("use_sliding_window", False):
        end = int(config.number("max_window_layers", 28))
        spec = mistral.with_windows(spec, config, slides=lambda index: index % 2 == 0 and index < end)
    expert = replace(mlp, width=config.count("moe_intermediate_size", 1408))
    experts = read_experts(config, expert, count=60, top_k=4, renormalize=config.flag("norm_topk_prob", False))
    names = llama.tensor_names(config, qkv_bias=config.flag("qkv_bias", True))
    return with_shared_and_routed(config, spec, names, experts, shared_width=5632)


def with_shared_and_routed(
    config: Config, spec: ModelSpec, names: TensorNames, experts: ExpertsSpec, shared_width: int
) -> tuple[ModelSpec, TensorNames]:
    """`shared_width` is the family's default."""
    shared = replace(experts.mlp, width=config.count("shared_expert_intermediate_size", shared_width))
    own = "mlp.shared_expert"
    layer = with_shared_expert(names.layer, [f"{own}.gate_proj", f"{own}.up_proj"], f"{own}.down_proj", f"{own}_gate")
    return with_routed(config, spec, replace(names, layer=layer), replace(experts, shared=shared, shared_gate=True))


def with_routed(
    config: Config, spec: ModelSpec, names: TensorNames, experts: ExpertsSpec
) -> tuple[ModelSpec, TensorNames]:
    period, listed = config.count("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    dense = [index for index in range(spec.layers) if index in listed or (index + 1) % period]
    spec = replace(spec, mlp=experts, other_layers=dict.fromkeys(dense, spec.usual_layer))

    own = "mlp.experts.{}"
    first = [f"{own}.gate_proj", f"{own}.up_proj"]
    return spec, replace(names, layer=with_experts(names.layer, "mlp.gate", first, f"{own}.down_proj", "mlp.experts"))
