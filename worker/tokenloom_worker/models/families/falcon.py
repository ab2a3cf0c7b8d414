"""Falcon in its 7B, 40B and RW layouts, under its own model_type or the two RefinedWeb ones."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import bloom
from tokenloom_worker.models.rotary import read_rotary
from tokenloom_worker.models.spec import AttentionSpec, Head, MlpSpec, ModelSpec, NormSpec, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    config = config.aliased(
        hidden_size="n_embed", num_attention_heads="n_head", num_hidden_layers="n_layer", num_kv_heads="n_head_kv"
    )
    hidden, heads, kind = config.count("hidden_size"), config.count("num_attention_heads"), config.values["model_type"]
    large, alibi = config.flag("new_decoder_architecture", kind == "RefinedWeb"), config.flag("alibi", False)
    parallel, size = large or config.flag("parallel_attn", kind == "falcon"), hidden // heads
    kv_heads = (
        config.count("num_kv_heads", heads) if large else 1 if config.flag("multi_query", kind == "falcon") else heads
    )
    spec = ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=config.count("num_hidden_layers"),
        max_positions=config.count("max_position_embeddings", 2048),
        attention=AttentionSpec(heads, kv_heads, size, alibi=size**-0.5 if alibi else None),  # it scales its ALiBi too
        mlp=MlpSpec(config.count("ffn_hidden_size", 4 * hidden), config.activation("activation", "gelu")),
        norm=NormSpec(config.number("layer_norm_epsilon", 1e-5), center=True, bias=True),
        rotary=None if alibi else read_rotary(config, size),
        parallel_residual=parallel,
    )
    bias = config.flag("bias", False)
    layer = bloom.layer_names("h.{}", "self_attention", bias, bias)
    if parallel and config.count("num_ln_in_parallel_attn", 2 if large else 1) == 2:
        layer = replace(layer, attention_norm="ln_attn", mlp_norm="ln_mlp")
    elif parallel:
        layer = replace(layer, mlp_norm=None)
    head = Head("lm_head", config.flag("tie_word_embeddings", True))
    return spec, TensorNames("transformer.", "word_embeddings", layer, "ln_f", head)
