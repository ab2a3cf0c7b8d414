"""DeepSeek V3, and what shares its layout: R1, Kimi K2 and GLM-4.7-Flash. GLM-4.5 has only its experts."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama
from tokenloom_worker.models.layers.experts import ExpertGroups, read_experts, with_experts, with_shared_expert
from tokenloom_worker.models.layers.latent_attention import LatentAttentionSpec, with_latent_attention
from tokenloom_worker.models.rotary import read_rotary
from tokenloom_worker.models.spec import ModelSpec, TensorNames

_DEFAULTS = {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61}
_DEFAULTS |= {"num_attention_heads": 128, "max_position_embeddings": 4096, "q_lora_rank": 1536}
_ROUTING = {"n_routed_experts": 256, "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4}
_ROUTING_KEYS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}  # all that is implemented
_LARGEST_KEY = 576  # that the kernels take


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    config = config.with_defaults(_DEFAULTS | _ROUTING | {"routed_scaling_factor": 2.5})
    return with_routing(config, *with_latents(config), dense=range(int(config.number("first_k_dense_replace", 3))))


def with_latents(config: Config) -> tuple[ModelSpec, TensorNames]:
    """The model with a plain MLP in every layer."""
    latent, turning = config.count("kv_lora_rank", 512), config.count("qk_rope_head_dim", 64)
    if latent + turning > _LARGEST_KEY:
        raise config.error("kv_lora_rank", f"at most {_LARGEST_KEY} together with qk_rope_head_dim, {turning}")
    rotary = read_rotary(config, turning)
    if not rotary or rotary.size != turning:
        raise config.error("partial_rotary_factor", "1, since all of qk_rope_head_dim rotates")
    rotary = replace(rotary, stored="interleaved" if config.flag("rope_interleave", True) else "halves")
    key_size = config.count("qk_nope_head_dim", 128)
    attention = LatentAttentionSpec(
        heads=config.count("num_attention_heads"),
        kv_heads=1,
        head_size=latent + turning,
        latent=latent,
        query_rank=config.count("q_lora_rank") if "q_lora_rank" in config else None,
        key_size=key_size,
        value_size=config.count("v_head_dim", 128),
        scale=(key_size + turning) ** -0.5 * _yarn_gain(config) ** 2,
    )
    spec = llama.read_spec(Config(config.values | {"head_dim": turning}))
    bias = config.flag("attention_bias", False)
    names = llama.tensor_names(config, out_bias=bias)
    return replace(spec, attention=attention, rotary=rotary), replace(
        names, layer=with_latent_attention(names.layer, bias)
    )


def with_routing(
    config: Config, spec: ModelSpec, names: TensorNames, dense: Sequence[int]
) -> tuple[ModelSpec, TensorNames]:
    """Gives experts to all layers but the `dense` ones."""
    for key, implemented in _ROUTING_KEYS.items():
        if config.values.get(key, implemented) != implemented:
            raise config.error(key, repr(implemented))
    expert = replace(llama.read_mlp(config), width=config.count("moe_intermediate_size"))
    experts = read_experts(config, expert, config.count("n_routed_experts"), 8, config.flag("norm_topk_prob", True))
    groups = ExpertGroups(config.count("n_group", 1), config.count("topk_group", 1))
    if experts.count % groups.count or experts.count < 2 * groups.count:
        raise config.error("n_group", f"such that it divides the {experts.count} experts into groups of 2 or more")
    if not experts.top_k <= groups.chosen * experts.count // groups.count <= experts.count:
        raise config.error("topk_group", f"at most n_group, and enough groups for a token's {experts.top_k} experts")
    shared = int(config.number("n_shared_experts", 1)) * expert.width
    experts = replace(experts, groups=groups, scale=config.number("routed_scaling_factor", 1))
    experts = replace(experts, shared=replace(expert, width=shared) if shared else None)
    plain = {index: spec.usual_layer for index in range(spec.layers) if index in dense}

    def mlp(module: str) -> tuple[list[str], str]:
        return [f"{module}.gate_proj", f"{module}.up_proj"], f"{module}.down_proj"

    layer = with_experts(names.layer, "mlp.gate", *mlp("mlp.experts.{}"), stacked="mlp.experts")
    layer = with_shared_expert(layer, *mlp("mlp.shared_experts"))
    return replace(spec, mlp=experts, other_layers=plain), replace(names, layer=layer)


def _yarn_gain(config: Config) -> float:
    """On queries and on keys, in the parts that rotate and in those that do not."""
    key = "rope_scaling" if config.section("rope_scaling") else "rope_parameters"
    settings = config.within(key).aliased(rope_type="type")
    if settings.values.get("rope_type", "default") == "default" or not settings.number("mscale_all_dim", 0):
        return 1.0
    return 1 + 0.1 * settings.number("mscale_all_dim") * math.log(max(settings.number("factor"), 1))
