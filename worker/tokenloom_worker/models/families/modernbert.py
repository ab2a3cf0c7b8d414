"""ModernBERT: a pre-norm encoder with rotary positions, a gated MLP, and a window in two layers of three."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.families import mistral
from tokenloom_worker.models.pooling_spec import Dense, LayerNorm, PoolingSpec
from tokenloom_worker.models.rotary import with_rotary_by_window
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
    if "rope_scaling" in config:
        raise config.error("rope_scaling", "absent; put the scaling of each type of layer in rope_parameters")
    hidden, heads = config.count("hidden_size", 768), config.count("num_attention_heads", 12)
    spec = ModelSpec(
        vocab_size=config.count("vocab_size", 50368),
        hidden_size=hidden,
        layers=config.count("num_hidden_layers", 22),
        max_positions=config.count("max_position_embeddings", 8192),
        attention=AttentionSpec(heads, heads, hidden // heads, bidirectional=True),
        mlp=MlpSpec(config.count("intermediate_size", 1152), config.activation("hidden_activation", "gelu"), True),
        norm=NormSpec(config.number("norm_eps", 1e-5), center=True, bias=config.flag("norm_bias", False)),
    )
    period, window = config.count("global_attn_every_n_layers", 3), config.count("local_attention", 128) // 2 + 1
    spec = mistral.with_windows(spec, Config(config.values | {"sliding_window": window}), lambda i: i % period > 0)
    theta = config.number("global_rope_theta", 160000)
    local_theta = theta if "local_rope_theta" in config.nulls else config.number("local_rope_theta", 10000)
    spec = with_rotary_by_window(spec, config, theta, local_theta)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    layer = LayerNames(
        path="layers.{}",
        attention_norm="attn_norm",
        qkv=Projection(["attn.Wqkv"], attention_bias),
        attention_out=Projection(["attn.Wo"], attention_bias),
        mlp_norm="mlp_norm",
        mlp_in=Projection(["mlp.Wi"], mlp_bias),
        mlp_out=Projection(["mlp.Wo"], mlp_bias),
        normed_input=True,
    )
    names = TensorNames("model.", "embeddings.tok_embeddings", layer, "final_norm", Head("decoder"), "embeddings.norm")
    return spec, replace(names, classifier=_classifier(config, spec), unused=("head.dense", "head.norm"))


def _classifier(config: Config, spec: ModelSpec) -> PoolingSpec:
    if (mode := config.values.get("classifier_pooling", "cls")) not in ("cls", "mean"):
        raise config.error("classifier_pooling", "cls or mean")
    activation = config.activation("classifier_activation", "gelu")
    dense = Dense("head.dense", spec.hidden_size, config.flag("classifier_bias", False), activation)
    return PoolingSpec((mode,), (dense, LayerNorm("head.norm", spec.norm.eps, spec.norm.bias), Dense("classifier", 1)))
