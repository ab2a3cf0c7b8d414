"""OLMo 2 and 3: norms only after each block, and one over all the heads of the queries and of the keys."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama, mistral
from tokenloom_worker.models.rotary import with_rotary_by_window
from tokenloom_worker.models.spec import ModelSpec, TensorNames


def describe_2(config: Config) -> tuple[ModelSpec, TensorNames]:
    spec, bias = llama.read_spec(config.with_defaults({"rms_norm_eps": 1e-5})), config.flag("attention_bias", False)
    names = llama.tensor_names(config, bias, bias)
    layer = replace(
        names.layer,
        attention_norm=None,
        mlp_norm=None,
        head_norms=("self_attn.q_norm", "self_attn.k_norm"),
        output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    )
    return replace(spec, attention=replace(spec.attention, norms_across_heads=True)), replace(names, layer=layer)


def describe_3(config: Config) -> tuple[ModelSpec, TensorNames]:
    spec, names = describe_2(config.without("rope_parameters", "rope_scaling"))
    spec, theta = (
        mistral.with_windows(spec, config, lambda index: (index + 1) % 4 > 0),
        config.number("rope_theta", 5e5),
    )
    return with_rotary_by_window(spec, config, full_theta=theta, window_theta=theta), names
