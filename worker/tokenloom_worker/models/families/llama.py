"""Llama 1, 2 and 3, and the models that share their layout, such as SmolLM2."""

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.rotary import read_rotary
from tokenloom_worker.models.spec import AttentionSpec, MlpSpec, ModelSpec, NormSpec, Projection, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    spec = ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=config.count("num_hidden_layers"),
        max_positions=config.count("max_position_embeddings", 2048),
        attention=AttentionSpec(heads, config.count("num_key_value_heads", heads), head_size),
        mlp=MlpSpec(config.count("intermediate_size"), config.activation("hidden_act", "silu"), gated=True),
        norm=NormSpec(config.number("rms_norm_eps", 1e-6)),
        rotary=read_rotary(config, head_size),
    )
    return spec, TensorNames(
        prefix="model.",
        embedding="embed_tokens",
        final_norm="norm",
        head="lm_head",
        tied_head=config.flag("tie_word_embeddings", False),
        layer="layers.{}",
        attention_norm="input_layernorm",
        qkv=Projection(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], attention_bias),
        attention_out=Projection(["self_attn.o_proj"], attention_bias),
        mlp_norm="post_attention_layernorm",
        mlp_in=Projection(["mlp.gate_proj", "mlp.up_proj"], mlp_bias),
        mlp_out=Projection(["mlp.down_proj"], mlp_bias),
    )
