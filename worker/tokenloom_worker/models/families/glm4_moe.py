"""GLM-4.5 to 4.7, which route as DeepSeek V3 does. The lite kind, GLM-4.7-Flash, has its latent attention too."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import deepseek, llama
from tokenloom_worker.models.spec import ModelSpec, TensorNames

_DEFAULTS = {"num_key_value_heads": 8, "intermediate_size": 10944, "max_position_embeddings": 131072}
_DEFAULTS |= {"n_routed_experts": 128, "moe_intermediate_size": 1408}
_LITE = {"intermediate_size": 10240, "max_position_embeddings": 202752, "q_lora_rank": 768, "qk_nope_head_dim": 192}
_LITE |= {"v_head_dim": 256, "n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    config = config.with_defaults(_DEFAULTS | {"rms_norm_eps": 1e-5})
    names = llama.tensor_names(config, qkv_bias=config.flag("attention_bias", False))
    if config.flag("use_qk_norm", False):
        names = replace(names, layer=replace(names.layer, head_norms=("self_attn.q_norm", "self_attn.k_norm")))
    return deepseek.with_routing(config, llama.read_spec(config, rotating=0.5), names, _first_layers(config))


def describe_lite(config: Config) -> tuple[ModelSpec, TensorNames]:
    config = config.with_defaults(_LITE | {"rms_norm_eps": 1e-5, "routed_scaling_factor": 1.8})
    spec, names = deepseek.with_latents(config)
    if (kinds := config.values.get("mlp_layer_types")) is None:
        return deepseek.with_routing(config, spec, names, _first_layers(config))
    if (
        not isinstance(kinds, list)
        or len(kinds) != spec.layers
        or any(each not in ("dense", "sparse") for each in kinds)
    ):
        raise config.error("mlp_layer_types", f"a list with dense or sparse for each of the {spec.layers} layers")
    return deepseek.with_routing(config, spec, names, [index for index, kind in enumerate(kinds) if kind == "dense"])


def _first_layers(config: Config) -> range:
    return range(int(config.number("first_k_dense_replace", 1)))
