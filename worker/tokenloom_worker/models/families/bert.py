"""BERT and the encoders that share its post-norm layer: RoBERTa, XLM-R, CamemBERT and MPNet."""

from dataclasses import replace

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.pooling_spec import Dense, PoolingSpec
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

_LAYER = LayerNames(
    path="encoder.layer.{}",
    attention_norm="attention.output.LayerNorm",
    qkv=Projection(["attention.self.query", "attention.self.key", "attention.self.value"], bias=True),
    attention_out=Projection(["attention.output.dense"], bias=True),
    mlp_norm="output.LayerNorm",
    mlp_in=Projection(["intermediate.dense"], bias=True),
    mlp_out=Projection(["output.dense"], bias=True),
    post_norm=True,
)
_PRETRAINING_HEADS = (
    *("cls.predictions", "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"),
    *("cls.predictions.decoder", "cls.seq_relationship"),
    *("lm_head", "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"),
)


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    return _encoder(config, "bert.", 0, ("pooler.dense", "classifier"))


def describe_roberta(config: Config) -> tuple[ModelSpec, TensorNames]:
    """Positions start after the id of the padding token."""
    return _encoder(config, "roberta.", config.token("pad_token_id", 1) + 1)


def describe_mpnet(config: Config) -> tuple[ModelSpec, TensorNames]:
    """It has no token types, and adds a learned bias to each score, by the distance."""
    if config.count("relative_attention_num_buckets", 32) != 32:
        raise config.error("relative_attention_num_buckets", "32")
    spec, names = _encoder(config, "mpnet.", 2)
    layer = replace(
        _LAYER,
        attention_norm="attention.LayerNorm",
        qkv=Projection(["attention.attn.q", "attention.attn.k", "attention.attn.v"], bias=True),
        attention_out=Projection(["attention.attn.o"], bias=True),
        vectors={"distance_biases": "encoder.relative_attention_bias.weight"},
    )
    spec = replace(spec, attention=replace(spec.attention, distance_biases=True), token_types=0)
    return spec, replace(names, layer=layer, token_types=None)


def _encoder(
    config: Config,
    prefix: str,
    first_position: int,
    classifier: tuple[str, str] = ("classifier.dense", "classifier.out_proj"),
) -> tuple[ModelSpec, TensorNames]:
    if config.values.get("position_embedding_type", "absolute") != "absolute":
        raise config.error("position_embedding_type", "absolute")
    if config.flag("is_decoder", False):
        raise config.error("is_decoder", "false")
    if (positions := config.count("max_position_embeddings", 512) - first_position) < 1:
        raise config.error("max_position_embeddings", f"above {first_position}, where positions start")
    hidden, heads = config.count("hidden_size", 768), config.count("num_attention_heads", 12)
    spec = ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=config.count("num_hidden_layers", 12),
        max_positions=positions,
        attention=AttentionSpec(heads, heads, hidden // heads, bidirectional=True),
        mlp=MlpSpec(config.count("intermediate_size", 3072), config.activation("hidden_act", "gelu")),
        norm=NormSpec(config.number("layer_norm_eps", 1e-12), center=True, bias=True),
        normed_residual=1.0,
        token_types=config.count("type_vocab_size", 2),
    )
    return spec, TensorNames(
        prefix=prefix,
        embedding="embeddings.word_embeddings",
        layer=_LAYER,
        final_norm=None,
        head=Head("lm_head"),
        embedding_norm="embeddings.LayerNorm",
        learned_positions="embeddings.position_embeddings",
        position_offset=first_position,
        token_types="embeddings.token_type_embeddings",
        classifier=PoolingSpec(("cls",), (Dense(classifier[0], hidden, activation="tanh"), Dense(classifier[1], 1))),
        unused=(*_PRETRAINING_HEADS, "pooler.dense", "embeddings"),
    )
