"""GPT-NeoX: Pythia and StableLM-alpha."""

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.rotary import read_rotary
from tokenloom_worker.models.spec import AttentionSpec, MlpSpec, ModelSpec, NormSpec, Projection, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    attention_bias = config.flag("attention_bias", True)
    theta, fraction = config.number("rotary_emb_base", 10000), config.number("rotary_pct", 0.25)
    spec = ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=config.count("num_hidden_layers"),
        max_positions=config.count("max_position_embeddings", 2048),
        attention=AttentionSpec(heads, heads, hidden // heads),
        mlp=MlpSpec(config.count("intermediate_size"), config.activation("hidden_act", "gelu")),
        norm=NormSpec(config.number("layer_norm_eps", 1e-5), center=True, bias=True),
        rotary=read_rotary(config, hidden // heads, theta, fraction),
        parallel_residual=config.flag("use_parallel_residual", True),
    )
    return spec, TensorNames(
        prefix="gpt_neox.",
        embedding="embed_in",
        final_norm="final_layer_norm",
        head="embed_out",
        tied_head=config.flag("tie_word_embeddings", False),
        layer="layers.{}",
        attention_norm="input_layernorm",
        qkv=Projection(["attention.query_key_value"], attention_bias),
        qkv_layout="grouped",
        attention_out=Projection(["attention.dense"], attention_bias),
        mlp_norm="post_attention_layernorm",
        mlp_in=Projection(["mlp.dense_h_to_4h"], bias=True),
        mlp_out=Projection(["mlp.dense_4h_to_h"], bias=True),
    )
