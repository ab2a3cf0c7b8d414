"""LFM2: short convolutions in most layers, and attention with normalized queries and keys in the others."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import llama
from tokenloom_worker.models.layers.recurrent import read_taps, with_recurrent_layers
from tokenloom_worker.models.layers.short_convolution import ShortConvolutionSpec
from tokenloom_worker.models.spec import MlpSpec, ModelSpec, NormSpec, Projection, TensorNames

_DEFAULTS = {"intermediate_size": 12288, "num_key_value_heads": 8, "max_position_embeddings": 128000}


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    config, bias = config.with_defaults(_DEFAULTS), config.flag("conv_bias", False)
    mlp, norm = MlpSpec(_mlp_width(config), "silu", gated=True), NormSpec(config.number("norm_eps", 1e-5))
    spec = replace(llama.read_spec(config, theta=1e6), mlp=mlp, norm=norm)
    mixer = ShortConvolutionSpec(read_taps(config, "conv_L_cache", 3), bias)
    attending = config.indices("full_attn_idxs") if "full_attn_idxs" in config else range(spec.layers)
    spec = with_recurrent_layers(spec, config, mixer, ["conv"], lambda index: index in attending)

    names = llama.tensor_names(config, tied=True)
    layer = replace(
        names.layer,
        attention_norm="operator_norm",
        attention_out=Projection(["self_attn.out_proj"]),
        head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
        mlp_norm="ffn_norm",
        mlp_in=Projection(["feed_forward.w1", "feed_forward.w3"]),
        mlp_out=Projection(["feed_forward.w2"]),
        matrices={f"convolution_{end}": Projection([f"conv.{end}_proj"], bias) for end in ("in", "out")},
    )
    head = replace(names.head, tied=config.flag("tie_embedding", names.head.tied))
    return spec, replace(names, layer=layer, final_norm="embedding_norm", head=head)


def _mlp_width(config: Config) -> int:
    width = config.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width, multiple = 2 * width // 3, config.count("block_multiple_of", 256)
    if "block_ffn_dim_multiplier" not in config.nulls:
        width = -(-int(config.number("block_ffn_dim_multiplier", 1) * width) // multiple) * multiple
    return Config({"the MLP's width": width}).count("the MLP's width")
