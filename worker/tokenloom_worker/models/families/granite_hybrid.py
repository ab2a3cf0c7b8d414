"""Granite 4: Mamba-2 in most layers, and a shared MLP in all, perhaps beside experts."""

import math
from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import granite, llama
from tokenloom_worker.models.layers.experts import read_experts, with_shared_expert
from tokenloom_worker.models.layers.mamba import MambaSpec
from tokenloom_worker.models.layers.recurrent import read_head_size, read_taps, with_recurrent_layers
from tokenloom_worker.models.spec import ModelSpec, Projection, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    spec, names, bias = granite.read_spec(config), granite.expert_names(config), config.flag("mamba_proj_bias", False)
    shared = replace(llama.read_mlp(config), width=config.count("shared_intermediate_size", 1024))
    if config.number("num_local_experts", 8):
        spec = replace(spec, mlp=replace(read_experts(config, llama.read_mlp(config), count=8, top_k=2), shared=shared))
    else:
        spec = replace(spec, mlp=shared)
    if config.values.get("position_embedding_type") != "rope":
        spec = replace(spec, rotary=None)
    called, listed = ["mamba", "linear_attention"], config.values.get("layer_types")
    if not isinstance(listed, list) or any(kind in called for kind in listed):  # without one, its sizes may be anything
        spec = with_recurrent_layers(spec, config, _read_mamba(config, spec.hidden_size), called, lambda index: False)

    first, second = "shared_mlp.input_linear", "shared_mlp.output_linear"
    layer = with_shared_expert(names.layer, [first], second)
    matrices = {**layer.matrices, **{f"mamba_{end}": Projection([f"mamba.{end}_proj"], bias) for end in ("in", "out")}}
    layer = replace(layer, mlp_in=Projection([first]), mlp_out=Projection([second]), matrices=matrices)
    return spec, replace(names, layer=layer)


def _read_mamba(config: Config, hidden: int) -> MambaSpec:
    heads, groups = config.count("mamba_n_heads", 128), config.count("mamba_n_groups", 1)
    if (inner := config.count("mamba_expand", 2) * hidden) % heads or heads % groups:
        raise config.error("mamba_n_heads", f"a multiple of mamba_n_groups that divides {inner}")
    if config.values.get("mamba_d_head", "auto") not in ("auto", inner // heads):
        raise config.error("mamba_d_head", f"auto or {inner // heads}")
    if config.activation("hidden_act", "silu") != "silu":
        raise config.error("hidden_act", "silu")
    size = read_head_size(config.without("mamba_d_head"), "mamba_d_head", inner // heads)
    state, taps = read_head_size(config, "mamba_d_state", 256), read_taps(config, "mamba_d_conv", 4)
    return MambaSpec(heads, size, groups, state, taps, config.flag("mamba_conv_bias", True), _step_limit(config))


def _step_limit(config: Config) -> tuple[float, float]:
    match config.values.get("time_step_limit", [0, math.inf]):
        case [int() | float() as least, {"__float__": "Infinity"}]:  # as transformers writes it
            return float(least), math.inf
        case [int() | float() as least, int() | float() as most] if least <= most:
            return float(least), float(most)
    raise config.error("time_step_limit", "a least and a greatest step")
