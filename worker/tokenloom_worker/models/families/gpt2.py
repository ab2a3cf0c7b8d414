"""GPT-2."""

from tokenloom_worker.models.config import Config
from tokenloom_worker.models.spec import AttentionSpec, MlpSpec, ModelSpec, NormSpec, Projection, TensorNames


def describe(config: Config) -> tuple[ModelSpec, TensorNames]:
    hidden, heads, layers = config.count("n_embd"), config.count("n_head"), config.count("n_layer")
    scale = (heads / hidden) ** 0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_layer = config.flag("scale_attn_by_inverse_layer_idx", False)
    scales = tuple(scale / (layer + 1) if by_layer else scale for layer in range(layers))
    spec = ModelSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=layers,
        max_positions=config.count("n_positions", 1024),
        attention=AttentionSpec(heads, heads, hidden // heads, scales),
        mlp=MlpSpec(config.count("n_inner", 4 * hidden), config.activation("activation_function", "gelu_new")),
        norm=NormSpec(config.number("layer_norm_epsilon", 1e-5), center=True, bias=True),
    )
    return spec, TensorNames(
        prefix="transformer.",
        embedding="wte",
        learned_positions="wpe",
        final_norm="ln_f",
        head="lm_head",
        tied_head=config.flag("tie_word_embeddings", True),
        layer="h.{}",
        attention_norm="ln_1",
        qkv=_conv1d("attn.c_attn"),
        attention_out=_conv1d("attn.c_proj"),
        mlp_norm="ln_2",
        mlp_in=_conv1d("mlp.c_fc"),
        mlp_out=_conv1d("mlp.c_proj"),
    )


def _conv1d(module: str) -> Projection:
    return Projection([module], bias=True, transposed=True)
