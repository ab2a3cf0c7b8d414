"""The text model of Gemma 4. Full layers have heads of their own size, and the last layers may share earlier KV."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import gemma
from tokenloom_worker.models.layers.experts import read_experts, with_experts
from tokenloom_worker.models.layers.mlp_and_experts import MlpAndExpertsSpec
from tokenloom_worker.models.rotary import read_rotary
from tokenloom_worker.models.spec import (
    AttentionSpec,
    LayerInputsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    Projection,
    TensorNames,
)

_ROTARY = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_DEFAULTS = {"num_hidden_layers": 30, "sliding_window": 512, "rope_parameters": _ROTARY}


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    if config.values.get("use_bidirectional_attention", "vision") != "vision":
        raise config.error("use_bidirectional_attention", "null or vision, since text is generated token by token")
    config = config.without("use_bidirectional_attention").with_defaults(_DEFAULTS)
    spec, names = gemma.describe_block(config, vocab_size=262144, positions=131072, period=6, logit_cap=0.0)
    windows = (*(spec.attention.windows or [None] * spec.layers)[:-1], None)  # whatever the config says of the last
    attention = replace(spec.attention, scales=(1.0,) * spec.layers, windows=windows, value_norm=True)
    spec = replace(spec, attention=attention, norm=replace(spec.norm, offset=0.0), layer_scalars=True)
    if config.values.get("hidden_size_per_layer_input") != 0:
        if config.count("vocab_size_per_layer_input", 262144) != spec.vocab_size:
            raise config.error("vocab_size_per_layer_input", f"the vocabulary's size, {spec.vocab_size}")
        activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
        spec = replace(spec, layer_inputs=LayerInputsSpec(config.count("hidden_size_per_layer_input", 256), activation))
    layers = {index: _read_layer(config, spec, index) for index in range(spec.layers)}
    return replace(spec, other_layers=layers), _tensor_names(config, names, layers)


def describe_unified(config: Config) -> tuple[ModelSpec, TensorNames]:
    defaults = {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
    return describe(config.with_defaults(defaults))


def _read_layer(config: Config, spec: ModelSpec, index: int) -> LayerSpec:
    windows, mlp = spec.attention.windows or (), spec.mlp
    assert isinstance(mlp, MlpSpec)
    attention = replace(_read_heads(config, spec.attention, index), kv_from=_kv_source(config, spec.attention, index))
    settings = config.within("rope_parameters").section(
        kind := "sliding_attention" if windows[index] else "full_attention"
    )
    if not settings or settings.get("rope_type") in ("dynamic", "longrope"):
        raise config.error("rope_parameters", f"an object with {kind}, free of dynamic and longrope scaling")
    own = Config({"rope_parameters": settings, "max_position_embeddings": spec.max_positions})
    rotary = read_rotary(own, attention.head_size)
    if attention.kv_from is not None and config.flag("use_double_wide_mlp", False):
        mlp = replace(mlp, width=2 * mlp.width)
    if not config.flag("enable_moe_block", False):
        return LayerSpec(attention, mlp, rotary)
    expert = replace(mlp, width=config.count("moe_intermediate_size"))
    experts = read_experts(config, expert, config.count("num_experts"), config.count("top_k_experts"))
    return LayerSpec(attention, MlpAndExpertsSpec(mlp, experts), rotary)


def _read_heads(config: Config, usual: AttentionSpec, index: int) -> AttentionSpec:
    """Files as published give the sizes of all full layers, and transformers saves those of each layer."""
    full = not (usual.windows or ())[index]
    from_keys, size, kv_heads = full and config.flag("attention_k_eq_v", False), usual.head_size, usual.kv_heads
    if "per_layer_config" in config:
        listed = config.within("per_layer_config")
        own = listed.within(next((key for key in listed.values if key.isdecimal() and int(key) == index), str(index)))
        if unread := {key: own.values[key] for key in own.values.keys() - {"head_dim", "num_key_value_heads"}}:
            raise own.unread(unread)
        size, kv_heads = own.count("head_dim", size), own.count("num_key_value_heads", kv_heads)
    elif full:
        size = config.count("global_head_dim", 512)
        kv_heads = config.count("num_global_key_value_heads", kv_heads) if from_keys else kv_heads
    return replace(usual, head_size=size, kv_heads=kv_heads, values_from_keys=from_keys)


def _kv_source(config: Config, attention: AttentionSpec, index: int) -> int | None:
    """A sharing layer reads the KV of the last layer with the same window that has its own."""
    windows = attention.windows or ()
    shared = config.count("num_kv_shared_layers") if config.values.get("num_kv_shared_layers", 0) != 0 else 0
    if index < len(windows) - shared:
        return None
    if not (alike := [other for other in range(len(windows) - shared) if windows[other] == windows[index]]):
        raise config.error("num_kv_shared_layers", "low enough that a layer of each type keeps its own KV")
    if _read_heads(config, attention, alike[-1]) != _read_heads(config, attention, index):
        raise config.error("per_layer_config", f"the same for layers {alike[-1]} and {index}, which share their KV")
    return alike[-1]


def _tensor_names(config: Config, names: TensorNames, layers: dict[int, LayerSpec]) -> TensorNames:
    matrices = {"layer_input_gate": "per_layer_input_gate", "layer_input_out": "per_layer_projection"}
    layer = replace(
        names.layer,
        head_norms=("self_attn.q_norm", "self_attn.k_norm"),
        matrices={name: Projection([module]) for name, module in matrices.items()},
        vectors={"layer_input_norm": "post_per_layer_input_norm", "layer_scalar": "layer_scalar"},
    )
    if config.flag("enable_moe_block", False):
        first = ["experts.{}.gate_proj", "experts.{}.up_proj"]
        layer = with_experts(layer, "router.proj", first, "experts.{}.down_proj", stacked="experts")
        vectors = {"dense_norm": "pre_feedforward_layernorm", "dense_post_norm": "post_feedforward_layernorm_1"}
        vectors |= {"experts_norm": "pre_feedforward_layernorm_2", "experts_post_norm": "post_feedforward_layernorm_2"}
        vectors |= {"router_gain": "router.scale", "expert_scales": "router.per_expert_scale"}
        layer = replace(layer, mlp_norm=None, vectors={**layer.vectors, **vectors})
    sharing = [
        index
        for index, each in layers.items()
        if isinstance(each.mixer, AttentionSpec) and each.mixer.kv_from is not None
    ]
    return replace(
        names,
        layer=layer,
        layer_inputs=("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"),
        unused=[f"layers.{index}.self_attn.{name}" for index in sharing for name in ("k_proj", "v_proj", "k_norm")],
    )
