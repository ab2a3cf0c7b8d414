"""GLM-4 from its release of April 2025: norms on both sides of each block, and half of each head rotating."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama
from tokenloom_worker.models.spec import ModelSpec, Projection, TensorNames

_DEFAULTS = {"num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1.5625e-7}


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    spec = llama.read_spec(config.with_defaults(_DEFAULTS), rotating=0.5)
    spec = replace(spec, rotary=spec.rotary and replace(spec.rotary, stored="interleaved"))
    names = llama.tensor_names(config, qkv_bias=config.flag("attention_bias", True))
    after = ("post_self_attn_layernorm", "post_mlp_layernorm")
    return spec, replace(names, layer=replace(names.layer, mlp_in=Projection(["mlp.gate_up_proj"]), output_norms=after))
