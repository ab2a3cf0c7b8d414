"""Llama 1, 2 and 3, and the models that share their arithmetic and names: Code Llama, SmolLM2, Aquila, XVERSE."""

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.rotary import read_rotary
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
    if "num_experts" in config:  # XVERSE's mixture has the same model_type
        raise config.error("num_experts", "absent, since this family has no experts")
    bias = config.flag("attention_bias", False)
    return read_spec(config), tensor_names(config, bias, bias, config.flag("mlp_bias", False))


def read_spec(config: Config, theta: float = 10000.0, rotating: float = 1.0) -> ModelSpec:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads)
    return ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=config.count("num_hidden_layers"),
        max_positions=config.count("max_position_embeddings", 2048),
        attention=AttentionSpec(heads, config.count("num_key_value_heads", heads), head_size),
        mlp=read_mlp(config),
        norm=NormSpec(config.number("rms_norm_eps", 1e-6)),
        rotary=read_rotary(config, head_size, theta, rotating),
    )


def read_mlp(config: Config) -> MlpSpec:
    return MlpSpec(config.count("intermediate_size"), config.activation("hidden_act", "silu"), gated=True)


def tensor_names(
    config: Config, qkv_bias: bool = False, out_bias: bool = False, mlp_bias: bool = False, tied: bool = False
) -> TensorNames:
    layer = LayerNames(
        path="layers.{}",
        attention_norm="input_layernorm",
        qkv=Projection(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], qkv_bias),
        attention_out=Projection(["self_attn.o_proj"], out_bias),
        mlp_norm="post_attention_layernorm",
        mlp_in=Projection(["mlp.gate_proj", "mlp.up_proj"], mlp_bias),
        mlp_out=Projection(["mlp.down_proj"], mlp_bias),
    )
    return TensorNames(
        "model.", "embed_tokens", layer, "norm", Head("lm_head", config.flag("tie_word_embeddings", tied))
    )
