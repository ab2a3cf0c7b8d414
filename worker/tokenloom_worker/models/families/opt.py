"""OPT, with the projections and the post-norm blocks of its 350m."""

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.spec import (
    AttentionSpec,
    Head,
    LayerNames,
    MlpSpec,
    ModelSpec,
    NormSpec,
    Projection,
    TensorNames,
)


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    pre_norm, bias = config.flag("do_layer_norm_before", True), config.flag("enable_bias", True)
    affine, narrow = config.flag("layer_norm_elementwise_affine", True), config.count("word_embed_proj_dim", hidden)
    spec = ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=config.count("num_hidden_layers"),
        max_positions=config.count("max_position_embeddings", 2048),
        attention=AttentionSpec(heads, heads, hidden // heads),
        mlp=MlpSpec(config.count("ffn_dim"), config.activation("activation_function", "relu")),
        norm=NormSpec(1e-5, center=True, bias=affine, gain=affine),
        normed_residual=None if pre_norm else 1.0,
        embedding_size=narrow,
    )
    layer = LayerNames(
        path="decoder.layers.{}",
        attention_norm="self_attn_layer_norm",
        qkv=Projection(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], bias),
        attention_out=Projection(["self_attn.out_proj"], bias),
        mlp_norm="final_layer_norm",
        mlp_in=Projection(["fc1"], bias),
        mlp_out=Projection(["fc2"], bias),
        post_norm=not pre_norm,
    )
    return spec, TensorNames(
        prefix="model.",
        embedding="decoder.embed_tokens",
        layer=layer,
        final_norm=None if config.flag("_remove_final_layer_norm", False) else "decoder.final_layer_norm",
        head=Head("lm_head", config.flag("tie_word_embeddings", True)),
        learned_positions="decoder.embed_positions",
        position_offset=2,
        projections=None if narrow == hidden else ("decoder.project_in", "decoder.project_out"),
    )
